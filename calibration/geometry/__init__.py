"""Calibration of the geometry: spot search, ROI placement, focus, settle time, phase response and beam centre."""
