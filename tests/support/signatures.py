"""Layers whose methods take and return more than single tensors."""

from typing import NamedTuple

from isolayer.layers import Dense
from isolayer.spec import Layer, Tensor, child, ops, shaped, static


class Cache(NamedTuple):
    key: Tensor
    value: Tensor


class Cell(Layer):
    n: int = static(default=3)

    @child
    def mix(self):
        return Dense(self.n, self.n)

    @shaped("batch n", ("batch n", "batch n"))
    def forward(self, x, state=None, temperature: float = 1.0, squash: bool = False):
        h, c = (x, x) if state is None else state
        y = self.mix(x + h) / temperature
        if squash:
            y = ops.tanh(y)
        return y, (y * c, c + 1)


class Decoder(Layer):
    """It has a signature like a language model's."""

    depth: int = static(default=2)

    @child
    def cells(self):
        return [Cell() for _ in range(self.depth)]

    @shaped(
        {"x": "batch 3", "pixels": "uint8[batch]"},
        lambda self: (Cache("batch 3", "batch 3"),) * self.depth,
    )
    def forward(self, batch, past=None, temperature: float = 2.0, *, squash: bool = True):
        x = batch["x"] + (batch["pixels"][:, None] + 200) / 256
        caches = []
        for at, cell in enumerate(self.cells):
            x, state = cell(x, past[at] if past else None, temperature, squash=squash)
            caches.append(Cache(*state))
        return {"logits": x, "past": tuple(caches), "extras": [x.sum(), None]}
