"""Device protocols, device drivers, and `Bench`, which captures every frame."""
