"""Prunes the digits classifier to a tenth of its weights while it trains, on each backend."""

import sys

import numpy as np
from models import classifier
from training import batches, digits, options, schedule, trainer_for

from isolayer import Layer, Tensor, ops, prune, shaped, state

STEPS = 1500
SPARSITY = 0.925  # of the masked layers, which with the dense last one makes 90%
PRUNING_STEPS = range(200, 1001, 50)


class Supervised(Layer):
    model: Layer

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)

    @shaped("batch 64", "int[batch]")
    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        return -ops.sum(ops.one_hot(labels, 10) * ops.log_softmax(self(x)), axis=-1)


def main() -> int:
    x, held_out, labels, answers = digits()
    is_good = True
    for backend in options(__doc__).backend:
        trainer, rates = trainer_for(Supervised(classifier), backend), schedule(STEPS)
        for step, rows in enumerate(batches(len(x), STEPS, 64)):
            if step in PRUNING_STEPS:  # fast at first, as in Zhu and Gupta (2017)
                left = 1 - PRUNING_STEPS.index(step) / (len(PRUNING_STEPS) - 1)
                trainer.model = prune(trainer.model, SPARSITY * (1 - left**3), scope="global")
            trainer.step(1e-2 * rates[step], x[rows], labels[rows])
        accuracy = np.mean(trainer.evaluate("forward", held_out).argmax(-1) == answers)
        arrays = state(trainer.model)
        weights = np.concatenate([arrays[p].ravel() for p in arrays if p.endswith("weight")])
        zeros = np.mean(weights == 0)
        print(
            f"{backend}: {accuracy:.1%} accurate, with {zeros:.1%} of {weights.size:,} weights gone"
        )
        is_good &= accuracy >= 0.95 and zeros >= 0.9
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
