"""A graph from its request to its code: looked up, traced and generated, here or on graph actors."""
