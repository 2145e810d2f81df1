"""Estimation of the whole-panel twin's parameters from camera frames."""
