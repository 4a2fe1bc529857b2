"""A digits classifier whose loss also pulls each embedding towards its nearest neighbours."""

import sys

import numpy as np
from training import digits, options, trainer_for

from isolayer import Layer, Tensor, child, layers, ops, shaped


class Classifier(Layer):
    pull: float
    neighbors: Layer = layers.NearestNeighbors(k=4)

    @child
    def embed(self) -> layers.MLP:
        return layers.MLP([64, 128, 16])

    @child
    def head(self) -> layers.Dense:
        return layers.Dense(16, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.embed(x))

    @shaped("batch 64")
    def spread(self, x: Tensor) -> Tensor:
        """The squared distance to a neighbour, as a share of that to the centre."""
        points = self.embed(x)
        return ops.mean(self.neighbors(points)[0]) / ops.sum(ops.var(points, axis=0))

    @shaped("batch 64", "int[batch]")
    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        cross_entropy = -ops.sum(ops.one_hot(labels, 10) * ops.log_softmax(self(x)), axis=-1)
        return cross_entropy + self.pull * self.spread(x)


def main() -> int:
    x, held_out, labels, answers = digits()
    is_good = True
    for backend in options(__doc__).backend:
        spreads = []
        for pull in (0, 1):
            trainer = trainer_for(Classifier(pull), backend)
            trainer.fit((x, labels), steps=400, size=128, rate=1e-2)
            accuracy = np.mean(trainer.evaluate("forward", held_out).argmax(-1) == answers)
            spreads.append(trainer.evaluate("spread", held_out))
            print(f"{backend}, pull {pull}: accuracy {accuracy:.1%}, spread {spreads[-1]:.3f}")
        is_good &= accuracy >= 0.95 and spreads[1] < spreads[0] / 2
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
