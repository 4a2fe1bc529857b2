"""Rewrites of a graph, and questions about one."""
