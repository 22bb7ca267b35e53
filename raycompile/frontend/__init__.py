"""The ways in: the backend, ``enable()``, the installing of hooks, and work that starts early."""
