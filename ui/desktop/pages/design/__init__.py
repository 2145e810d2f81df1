"""The Shapes page and the live generator: editing a design, and computing holograms for it."""
