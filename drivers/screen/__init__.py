"""An SLM that is connected as a second display. Its window runs in a separate process."""
