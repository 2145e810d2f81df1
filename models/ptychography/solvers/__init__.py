"""Iterative ptychography solvers. Importing them does not load torch."""
