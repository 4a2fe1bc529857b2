"""Fits a spline flow to scikit-learn's two moons on each backend, and plots density and samples."""

import sys

import numpy as np
from sklearn.datasets import make_moons
from training import Trainer, options, trainer_for

from isolayer import layers

LINE = np.linspace(-3, 4, 351, dtype=np.float32)


def moons(count: int, seed: int) -> np.ndarray:
    return make_moons(count, noise=0.05, random_state=seed)[0].astype(np.float32)


def trained(backend: str) -> Trainer:
    trainer = trainer_for(layers.SplineFlow(2), backend, "log_prob", sign=-1)
    trainer.fit((moons(10_000, seed=0),), steps=1200, size=256, rate=5e-3)
    return trainer


def main() -> int:
    from matplotlib.figure import Figure

    given = options(__doc__, "two_moons.png")
    figure = Figure((4 * len(given.backend), 6), layout="constrained")
    is_good = True
    columns = figure.subplots(2, len(given.backend), squeeze=False, sharex=True, sharey=True).T
    for backend, (above, below) in zip(given.backend, columns, strict=True):
        trainer = trained(backend)
        score = trainer.evaluate("log_prob", moons(10_000, seed=1)).mean()
        density = np.exp(trainer.evaluate("log_prob", np.stack(np.meshgrid(LINE, LINE), -1)))
        mass = np.trapezoid(np.trapezoid(density, LINE), LINE)
        print(
            f"{backend}: held-out log-likelihood {score:.3f}; the density integrates to {mass:.4f}"
        )
        is_good &= score >= -0.33 and abs(mass - 1) <= 0.01
        above.pcolormesh(LINE, LINE, density, cmap="Blues")
        above.set(title=f"{backend}: density", xlim=(-1.5, 2.5), ylim=(-1, 1.5))
        below.scatter(*trainer.evaluate("sample", 2000).T, s=2)
        below.set(title="samples")
    figure.savefig(given.plot)
    print(f"wrote {given.plot}")
    return 0 if is_good else 1


if __name__ == "__main__":
    sys.exit(main())
