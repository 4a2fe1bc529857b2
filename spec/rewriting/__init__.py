"""Rewrites that put one op with a kernel in place of several."""
