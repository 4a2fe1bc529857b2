"""The `isolayer` command."""

from isolayer.cli.commands import main

__all__ = ["main"]
