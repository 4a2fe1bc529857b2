"""Prints programs as Python source. A backend supplies only a `Dialect`."""
