"""Numerical building blocks: L-BFGS variants, polynomials, separable transforms, phases and error metrics."""
