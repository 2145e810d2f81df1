"""Editing and inspecting existing trap arrays."""
