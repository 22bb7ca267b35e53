"""The keys of graphs, and the store behind torch's two caches of them."""
