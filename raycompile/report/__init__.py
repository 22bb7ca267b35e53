"""What a process can tell its user about its compiles."""
