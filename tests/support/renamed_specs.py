"""Specs with `path_names` and `path_aliases`."""

# ruff: noqa: RUF012

from typing import ClassVar

from isolayer import Buffer, Layer, Trainable, buffer, child, init, ops, shaped, static, trainable
from isolayer.layers import BatchNorm, Dense, Dropout


class Chain(Layer):
    path_names = {"layers": ""}
    layers: list

    @shaped("batch 3")
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Named(Layer):
    path_names = {"layers": ""}
    layers: dict

    @shaped("batch 3")
    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x)
        return x


class Odd(Layer):
    """Arrays of each kind, under names that no attribute can have, beside a list's entries."""

    path_names = {
        "_1": "1",
        "keep": "my-mask",
        "lambda_": "lambda",
        "calls": "training",
        "last": 'a/b "c"',
        "layers": "",
    }
    n: int = static(default=3)
    _1: Trainable = trainable("n n", default=init.glorot, mask="keep")
    keep: Buffer = buffer("n n", dtype=bool, default=init.bernoulli(0.7))
    lambda_: Trainable = trainable("n n", default=((1, 2, 0), (0, 1, 0), (0, -1, 1)))
    calls: Buffer = buffer("", default=0.0)
    layers = child(lambda self: [Dense(self.n, self.n)])
    last = child(lambda self: Dense(self.n, self.n, bias=None))

    @shaped("batch n")
    def forward(self, x):
        if self.training:
            self.calls.assign(self.calls + 1)
        return self.last(self.layers[0](x @ self._1)) @ self.lambda_ + self.layers[0].bias


class Head(Layer):
    bias: Trainable = trainable("3", default=init.normal(1))

    @shaped("batch 3", "3 3")
    def forward(self, x, weight):
        return x @ weight.T + self.bias


class Tied(Layer):
    """One alias lies in a child, and the other in a layer that the spec does not have."""

    path_aliases: ClassVar = {"head.weight": "body.0.weight", "head.decoder.bias": "head.bias"}
    body = child(lambda self: Chain([Dense(3, 3)]))
    head = child(lambda self: Head())

    @shaped("batch 3")
    def forward(self, x):
        return self.head(self.body(x), self.body.layers[0].weight)


def whole():
    shared = Dense(3, 3)
    named = {"keys": shared, "layers": Odd(), "forward": Tied(), "type": shared, "f": ops.tanh}
    return Chain([Named(named), ops.tanh, Dropout(0.25), BatchNorm(3)])


WHOLE_PATHS = {
    *("0.keys.weight", "0.keys.bias"),
    *("0.layers.1", "0.layers.my-mask", "0.layers.lambda", "0.layers.training"),
    *("0.layers.0.weight", "0.layers.0.bias", '0.layers.a/b "c".weight'),
    *("0.forward.body.0.weight", "0.forward.body.0.bias", "0.forward.head.bias"),
    *("3.scale", "3.shift", "3.mean", "3.var"),
}
