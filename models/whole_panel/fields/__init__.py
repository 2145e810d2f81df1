"""Holograms for complex fields and for several planes, standard beams, and phase retrieval."""
