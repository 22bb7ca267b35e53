"""The process that holds a client's connection to Ray, and starts a private instance if it must."""
