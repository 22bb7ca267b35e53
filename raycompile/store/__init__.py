"""Checksummed entries, in a folder or at a URL. Nothing here knows of Ray or torch."""
