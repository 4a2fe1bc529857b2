"""Ready-made layers. They are written with the public API alone, so they double as examples."""

from typing import TYPE_CHECKING

from isolayer.layers.attention import MultiHeadAttention as MultiHeadAttention
from isolayer.layers.autoencoder import SparseAutoencoder as SparseAutoencoder
from isolayer.layers.convolution import AvgPool as AvgPool
from isolayer.layers.convolution import Conv as Conv
from isolayer.layers.convolution import MaxPool as MaxPool
from isolayer.layers.dense import Dense as Dense
from isolayer.layers.dense import MaskedDense as MaskedDense
from isolayer.layers.dropout import Dropout as Dropout
from isolayer.layers.embedding import Embedding as Embedding
from isolayer.layers.experts import MixtureOfExperts as MixtureOfExperts
from isolayer.layers.flatten import Flatten as Flatten
from isolayer.layers.flows.autoregressive import MaskedAutoregressive as MaskedAutoregressive
from isolayer.layers.flows.chain import Chain as Chain
from isolayer.layers.flows.columns import ColorTransform as ColorTransform
from isolayer.layers.flows.columns import Reverse as Reverse
from isolayer.layers.flows.columns import Roll as Roll
from isolayer.layers.flows.columns import Shuffle as Shuffle
from isolayer.layers.flows.coupling import AffineCoupling as AffineCoupling
from isolayer.layers.flows.coupling import RollingSplineCoupling as RollingSplineCoupling
from isolayer.layers.flows.coupling import SplineCoupling as SplineCoupling
from isolayer.layers.flows.densities import Flow as Flow
from isolayer.layers.flows.densities import FlowEnsemble as FlowEnsemble
from isolayer.layers.flows.densities import MaskedAutoregressiveFlow as MaskedAutoregressiveFlow
from isolayer.layers.flows.densities import SplineFlow as SplineFlow
from isolayer.layers.flows.elementwise import Dequantizer as Dequantizer
from isolayer.layers.flows.elementwise import InverseSoftplus as InverseSoftplus
from isolayer.layers.flows.elementwise import Scale as Scale
from isolayer.layers.flows.elementwise import ShiftBounds as ShiftBounds
from isolayer.layers.flows.elementwise import StandardScaler as StandardScaler
from isolayer.layers.flows.latents import Beta as Beta
from isolayer.layers.flows.latents import Joint as Joint
from isolayer.layers.flows.latents import Normal as Normal
from isolayer.layers.flows.latents import StudentT as StudentT
from isolayer.layers.flows.latents import SymmetricBeta as SymmetricBeta
from isolayer.layers.flows.latents import Uniform as Uniform
from isolayer.layers.flows.observed import ObservedFlow as ObservedFlow
from isolayer.layers.graphs import GraphAttention as GraphAttention
from isolayer.layers.graphs import GraphConv as GraphConv
from isolayer.layers.mlp import MLP as MLP
from isolayer.layers.neighbors import NearestNeighbors as NearestNeighbors
from isolayer.layers.normalization import BatchNorm as BatchNorm
from isolayer.layers.normalization import GroupNorm as GroupNorm
from isolayer.layers.normalization import LayerNorm as LayerNorm
from isolayer.layers.normalization import RMSNorm as RMSNorm
from isolayer.layers.recurrent import GRU as GRU
from isolayer.layers.recurrent import LSTM as LSTM
from isolayer.layers.residual import Residual as Residual
from isolayer.layers.sequential import Sequential as Sequential
from isolayer.layers.sparse import SparseLinear as SparseLinear
from isolayer.layers.top_k import TopK as TopK

# The imports above are the one list of layers. Their `as` tells type checkers that they are public.
if not TYPE_CHECKING:
    __all__ = sorted(name for name in dir() if isinstance(globals()[name], type))
