"""What is asked and answered: plain data, keys and fingerprints."""
