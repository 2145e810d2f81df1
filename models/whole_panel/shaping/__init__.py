"""Holograms for arbitrary intensity distributions in a sensor window."""
