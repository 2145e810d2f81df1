"""Procedures that drive a bench: geometry, twin fitting, drift compensation and camera feedback."""
