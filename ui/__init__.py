"""The front ends. They hold no physics and no file formats."""
