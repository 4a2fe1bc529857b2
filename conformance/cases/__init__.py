"""Draws the inputs and weights that a spec is checked on, from its shapes and limits alone."""

from isolayer.conformance.cases.case import Case

__all__ = ["Case"]  # released pickles name it here
