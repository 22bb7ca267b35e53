"""Whole graphs: found in the store, or compiled in another process."""
