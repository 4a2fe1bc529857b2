"""The three models. Each gives ten logits for a sample."""

from isolayer.layers import (
    MLP,
    BatchNorm,
    Conv,
    Dense,
    Flatten,
    LayerNorm,
    MaxPool,
    MultiHeadAttention,
    Residual,
    Sequential,
)
from isolayer.spec import Layer, ops

CLASSES, WIDTH, HEADS, RATE = 10, 128, 4, 1e-3
SHAPES = {"MLP": (64, 64), "CNN": (32, 28, 28, 1), "transformer": (8, 64, WIDTH)}
SPECS: dict[str, Layer] = {
    "MLP": MLP([64, 256, 256, CLASSES]),
    "CNN": Sequential(
        [
            *(Conv(1, 16, 3, padding="same"), BatchNorm(16), ops.relu, MaxPool(2)),
            *(Conv(16, 32, 3, padding="same"), BatchNorm(32), ops.relu, MaxPool(2)),
            *(Flatten(), Dense(7 * 7 * 32, CLASSES)),
        ]
    ),
    "transformer": Sequential(
        [
            Residual(Sequential([LayerNorm(WIDTH), MultiHeadAttention(WIDTH, HEADS, causal=True)])),
            Residual(Sequential([LayerNorm(WIDTH), MLP([WIDTH, 4 * WIDTH, WIDTH], "gelu")])),
            lambda x: ops.mean(x, axis=1),
            Dense(WIDTH, CLASSES),
        ]
    ),
}
