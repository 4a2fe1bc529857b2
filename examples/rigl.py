"""Trains a digits classifier that is 95% sparse from its first step, and rewires it as it learns.

Every so often the smallest weights go, and as many come back: at random, as in SET (Mocanu et al.,
2018), or where the loss is steepest, as in RigL (Evci et al., 2020). Both start from each seed.
"""

import math
import sys
from typing import Any

import numpy as np
from gradual_pruning import Supervised
from training import batches, digits, options, schedule, trainer_for

from isolayer import layers, load, lower, prune, regrow, state, with_masks

SPEC = with_masks(Supervised(layers.MLP([64, 128, 10])))
SPARSITY, STEPS, RATE = 0.95, 1000, 3e-2
REWIRING_STEPS, MOST_MOVED = range(25, 750, 25), 0.3
SEEDS = range(5)


def gradients(model: Any, backend: str, *batch: np.ndarray) -> dict[str, Any]:
    """Of the mean loss, by path."""
    if backend == "torch":
        model.zero_grad()
        model.loss(*batch).mean().backward()
        return {path: weight.grad for path, weight in model.named_parameters()}
    if backend == "jax":
        import jax

        return jax.grad(lambda params: model.bind(params).loss(*batch).mean())(model.params())
    import tensorflow as tf

    dense = model.model.layers
    weights = {f"model.layers.{at}.weight": layer.weight for at, layer in enumerate(dense)}
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model.loss(*batch))
    return tape.gradient(loss, weights)


def steepness(model: Any, spare: Any, backend: str, *batch: np.ndarray) -> dict[str, Any]:
    """A masked weight has gradient 0, so this asks a copy in which each is present, at 0."""
    dense = regrow(load(spare, state(model)), 0)
    slopes = gradients(dense, backend, *batch)
    return {path: abs(slope) for path, slope in slopes.items() if path.endswith("weight")}


def accuracy(backend: str, seed: int, by_gradient: bool, data: tuple[np.ndarray, ...]) -> float:
    x, held_out, labels, answers = data
    trainer, spare = trainer_for(SPEC, backend, seed=seed), lower(SPEC, backend)
    trainer.model, rates = prune(trainer.model, SPARSITY), schedule(STEPS)
    for step, rows in enumerate(batches(len(x), STEPS, 128)):
        batch = x[rows], labels[rows]
        if step in REWIRING_STEPS:
            scores = steepness(trainer.model, spare, backend, *batch) if by_gradient else None
            moved = MOST_MOVED * (1 + math.cos(math.pi * step / REWIRING_STEPS.stop)) / 2
            model = prune(trainer.model, 1 - (1 - SPARSITY) * (1 - moved))
            trainer.model = regrow(model, SPARSITY, seed=seed, scores=scores)
        trainer.step(RATE * rates[step], *batch)
    masks = [mask for path, mask in state(trainer.model).items() if path.endswith("mask")]
    assert all(mask.mean() <= 1 - SPARSITY for mask in masks)
    return float(np.mean(trainer.evaluate("forward", held_out).argmax(-1) == answers))


def main() -> int:
    data, is_good = digits(), True
    for backend in options(__doc__).backend:
        random, rigl = (
            np.array([accuracy(backend, seed, by_gradient, data) for seed in SEEDS])
            for by_gradient in (False, True)
        )
        for name, found in (("at random", random), ("by gradient", rigl)):
            each = ", ".join(f"{one:.1%}" for one in found)
            print(f"{backend}, regrown {name}: {found.mean():.1%} of held-out digits ({each})")
        is_good &= rigl.mean() > random.mean()
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
