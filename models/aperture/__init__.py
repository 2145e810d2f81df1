"""Holograms of f-matrices in the aperture: their encoding, the twin, the solver and the `fast` generator."""
