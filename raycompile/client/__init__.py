"""The user's side: futures, deadlines, fallback, and the pipe to the sidecar."""
