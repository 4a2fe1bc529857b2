"""Ops that compute each entry of their result from the same entry of their operands."""
