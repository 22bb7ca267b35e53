"""The plain data that processes exchange: jobs, messages, keys and toolchain fingerprints."""
