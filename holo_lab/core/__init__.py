"""What every layer shares: errors, jobs, logging, settings and storage."""
