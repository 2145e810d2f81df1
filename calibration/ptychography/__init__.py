"""Calibration of the sample arm for aperture-scanning Fourier ptychography."""
