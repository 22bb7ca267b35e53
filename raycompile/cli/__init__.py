"""The ``raycompile`` command."""

from raycompile.cli.main import main

__all__ = ["main"]
