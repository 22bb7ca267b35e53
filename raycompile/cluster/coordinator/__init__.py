"""The detached actor that runs the queue, and the actors that it starts."""
