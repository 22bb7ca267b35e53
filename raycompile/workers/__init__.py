"""Carrying out one job. Nothing here knows of Ray."""
