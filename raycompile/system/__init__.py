"""The operating system: clocks, helper processes, the host's cores and memory, and digests of files."""
