"""Generates a large backward graph's code in a second process, while the driver does the forward graph."""
