"""The application: `Lab`, its workspace, and the jobs that it runs."""
