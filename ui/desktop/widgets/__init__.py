"""Reusable widgets, which depend on no page and on no controller."""
