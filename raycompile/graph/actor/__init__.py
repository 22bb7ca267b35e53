"""The code that runs on a graph actor."""
