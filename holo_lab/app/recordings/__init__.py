"""Recordings of the camera, with the time and the hologram of each frame."""
