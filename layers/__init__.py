"""Ready-made layers. They are written with the public API alone, so they double as examples."""

from isolayer.layers.dense import Dense, MaskedDense
from isolayer.layers.sequential import Sequential
from isolayer.layers.top_k import TopK

__all__ = ["Dense", "MaskedDense", "Sequential", "TopK"]
