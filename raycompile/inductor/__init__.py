"""The backend and its hooks. All use of torch's private names is in this package."""
