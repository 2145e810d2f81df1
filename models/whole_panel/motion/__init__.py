"""Moving and rearranging traps, with their depths held while the liquid crystal switches."""
