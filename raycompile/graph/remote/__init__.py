"""The driver's side of a graph job: what travels, and how its result is taken in."""
