"""How raycompile attaches to torch's private code, which differs between versions."""
