"""Remote control: JSON over HTTP, from this computer only."""
