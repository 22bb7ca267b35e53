"""Generates a large backward graph's code in a second process, while the driver does the forward graph."""

LOGGER = "raycompile.inductor.backward"
"""The docs give this name to users."""
