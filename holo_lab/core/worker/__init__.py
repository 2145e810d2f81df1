"""A second process for computations that would stall an event loop."""
