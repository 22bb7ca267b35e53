"""``raycompile doctor`` and ``raycompile status``."""
