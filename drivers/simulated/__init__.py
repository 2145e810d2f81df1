"""A simulated bench. It models every pixel, and shares no code with the twins."""
