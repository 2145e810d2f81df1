"""Fourier ptychography: one forward model, and the methods that invert it."""
