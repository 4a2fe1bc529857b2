"""Trains a top-k sparse autoencoder on digits, with and without reviving its dead features."""

import sys

import numpy as np
from training import digits, options, trainer_for

from isolayer import Layer, layers, replace

FEATURES, MOST_DEAD = 512, 0.05


def autoencoder(revival: float, seed: int = 0) -> Layer:
    """Each feature starts by detecting the direction that it writes, as in Gao et al. (2024)."""
    spec = layers.SparseAutoencoder(64, FEATURES, k=8, dead_after=20, revival=revival)
    directions = np.random.default_rng(seed).normal(size=(FEATURES, 64))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return replace(replace(spec, "decoder.weight", directions), "encoder.weight", directions.T / 2)


def main() -> int:
    (x, held_out, *_), is_good = digits(), True
    x, held_out = x - x.mean(0), held_out - x.mean(0)  # or a few features would win every time
    for backend in options(__doc__).backend:
        dead = []
        for revival in (0, 1):
            trainer = trainer_for(autoencoder(revival), backend)
            trainer.fit((x,), steps=1500, size=128, rate=4e-3)
            error = np.mean((trainer.evaluate("forward", held_out) - held_out) ** 2)
            explained = 1 - error / held_out.var(0).mean()
            dead.append(trainer.evaluate("dead").sum())
            print(
                f"{backend}, revival {revival}: it explains {explained:.0%} of the variance; "
                f"{dead[-1]} of {FEATURES} features are dead"
            )
        is_good &= explained >= 0.8 and dead[1] < min(dead[0], MOST_DEAD * FEATURES)
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
