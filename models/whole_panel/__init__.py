"""Models and solvers that control every SLM pixel.

Intensity is in camera full scales per second. Spatial frequency is in cycles per SLM pixel. Arrays are indexed
(row, column), and a name that ends in `_xy` holds (x, y) on its last axis.
"""
