"""Fitting and validating the aperture twin, and camera feedback through it."""
