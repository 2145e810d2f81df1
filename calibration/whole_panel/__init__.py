"""Procedures that drive a bench with whole-panel holograms."""
