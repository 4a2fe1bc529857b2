"""Ready-made layers. They are written with the public API alone, so they double as examples."""

from isolayer.layers.attention import MultiHeadAttention
from isolayer.layers.convolution import AvgPool, Conv, MaxPool
from isolayer.layers.dense import Dense, MaskedDense
from isolayer.layers.dropout import Dropout
from isolayer.layers.embedding import Embedding
from isolayer.layers.flatten import Flatten
from isolayer.layers.mlp import MLP
from isolayer.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from isolayer.layers.recurrent import GRU, LSTM
from isolayer.layers.residual import Residual
from isolayer.layers.sequential import Sequential
from isolayer.layers.top_k import TopK

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GroupNorm",
    "LayerNorm",
    "MaskedDense",
    "MaxPool",
    "MultiHeadAttention",
    "RMSNorm",
    "Residual",
    "Sequential",
    "TopK",
]
