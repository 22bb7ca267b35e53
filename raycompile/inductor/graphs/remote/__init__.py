"""Graphs that graph actors compile. The result is the cache entries that this process would have saved."""
