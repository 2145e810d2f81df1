"""Holograms that use every pixel of the panel: spot arrays, trajectories, beam shaping and alignment patterns."""
