"""Holograms for spot arrays: layout checks, weighted Gerchberg–Saxton and trap motion."""
