"""Code that needs the real torch and runs outside the user's process."""
