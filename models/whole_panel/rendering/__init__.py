"""The per-pixel work of every whole-panel method: one interface, with kernels in numpy, numba and torch."""
