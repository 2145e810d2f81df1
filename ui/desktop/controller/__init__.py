"""The state of one open workspace, and the threads that act on it."""
