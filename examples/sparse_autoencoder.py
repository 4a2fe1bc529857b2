"""Trains a top-k sparse autoencoder on digits, with and without reviving its dead features."""

import sys

import numpy as np
from training import digits, options, trainer_for

from isolayer import layers


def main() -> int:
    (x, held_out, *_), is_good = digits(), True
    x, held_out = x - x.mean(0), held_out - x.mean(0)  # or a few features would win every time
    for backend in options(__doc__).backend:
        dead = []
        for revival in (0, 1 / 4):
            spec = layers.SparseAutoencoder(64, 512, k=8, dead_after=20, revival=revival)
            trainer = trainer_for(spec, backend)
            trainer.fit((x,), steps=600, size=128, rate=4e-3)
            error = np.mean((trainer.evaluate("forward", held_out) - held_out) ** 2)
            explained = 1 - error / held_out.var(0).mean()
            dead.append(trainer.evaluate("dead").sum())
            print(
                f"{backend}, revival {revival}: it explains {explained:.0%} of the variance; "
                f"{dead[-1]} of 512 features are dead"
            )
        is_good &= explained >= 0.75 and dead[1] < dead[0]
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
