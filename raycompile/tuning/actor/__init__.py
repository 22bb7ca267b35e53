"""The code that runs on a tuning actor."""
