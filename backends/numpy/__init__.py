"""The float64 reference. It runs the spec's own methods, so no code is generated for it."""

from isolayer.backends.registry import Backend

BACKEND = Backend("numpy", order=100)
