"""Ready-made layers. They are written with the public API alone, so they double as examples."""

from isolayer.layers.attention import MultiHeadAttention
from isolayer.layers.autoencoder import SparseAutoencoder
from isolayer.layers.convolution import AvgPool, Conv, MaxPool
from isolayer.layers.dense import Dense, MaskedDense
from isolayer.layers.dropout import Dropout
from isolayer.layers.embedding import Embedding
from isolayer.layers.flatten import Flatten
from isolayer.layers.flows.autoregressive import MaskedAutoregressive
from isolayer.layers.flows.chain import Chain
from isolayer.layers.flows.columns import ColorTransform, Reverse, Roll, Shuffle
from isolayer.layers.flows.coupling import AffineCoupling, RollingSplineCoupling, SplineCoupling
from isolayer.layers.flows.densities import Flow, MaskedAutoregressiveFlow, SplineFlow
from isolayer.layers.flows.elementwise import (
    Dequantizer,
    InverseSoftplus,
    Scale,
    ShiftBounds,
    StandardScaler,
)
from isolayer.layers.flows.latents import Normal, Uniform
from isolayer.layers.mlp import MLP
from isolayer.layers.neighbors import NearestNeighbors
from isolayer.layers.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from isolayer.layers.recurrent import GRU, LSTM
from isolayer.layers.residual import Residual
from isolayer.layers.sequential import Sequential
from isolayer.layers.top_k import TopK

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "AffineCoupling",
    "AvgPool",
    "BatchNorm",
    "Chain",
    "ColorTransform",
    "Conv",
    "Dense",
    "Dequantizer",
    "Dropout",
    "Embedding",
    "Flatten",
    "Flow",
    "GroupNorm",
    "InverseSoftplus",
    "LayerNorm",
    "MaskedAutoregressive",
    "MaskedAutoregressiveFlow",
    "MaskedDense",
    "MaxPool",
    "MultiHeadAttention",
    "NearestNeighbors",
    "Normal",
    "RMSNorm",
    "Residual",
    "Reverse",
    "Roll",
    "RollingSplineCoupling",
    "Scale",
    "Sequential",
    "ShiftBounds",
    "Shuffle",
    "SparseAutoencoder",
    "SplineCoupling",
    "SplineFlow",
    "StandardScaler",
    "TopK",
    "Uniform",
]
