"""Times candidates on tuning actors, and has all ranks agree on each winner."""
