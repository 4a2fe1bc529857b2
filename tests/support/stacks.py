"""Random models from the catalogue's layers. One layer's rounding is the next one's input."""

import random

from isolayer import layers
from isolayer.spec import init, ops

ACTIVATIONS = (None, None, "relu", "gelu", "tanh", "silu", "sigmoid")
# Each takes [batch, time, 4], and keeps all but the length of time.
MAKERS = (
    lambda draw: layers.Dense(4, 4, draw.choice(ACTIVATIONS)),
    lambda draw: layers.MaskedDense(4, 4, init.bernoulli(0.5), draw.choice(ACTIVATIONS)),
    lambda draw: layers.Conv(4, 4, (draw.choice((1, 2, 3)),), padding="same"),
    lambda draw: layers.Residual(layers.MLP([4, 5, 4], draw.choice(ACTIVATIONS[2:]))),
    lambda draw: layers.LayerNorm(4),
    lambda draw: layers.RMSNorm(4),
    lambda draw: layers.GroupNorm(draw.choice((1, 2, 4)), 4),
    lambda draw: layers.BatchNorm(4),
    lambda draw: layers.TopK(k=2, axis=-1),
    lambda draw: layers.TopK(fraction=0.5),
    lambda draw: layers.MaxPool((2,), padding="same"),
    lambda draw: layers.AvgPool((2,), padding="same"),
    lambda draw: layers.Dropout(0.25),
    lambda draw: layers.MultiHeadAttention(4, 2, causal=draw.random() < 0.5),
    lambda draw: layers.GRU(4, 4),
    lambda draw: draw.choice((ops.relu, ops.softmax, ops.log_softmax, ops.softplus)),
)


def random_stack(number):
    """A convolution and two to four more layers."""
    draw = random.Random(number)
    makers = [MAKERS[2], *draw.choices(MAKERS, k=draw.randint(2, 4))]
    return layers.Sequential([make(draw) for make in makers])
