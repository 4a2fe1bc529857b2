"""Learns a density of y that splits in two as its context grows, and plots it beside the truth."""

import sys

import numpy as np
from matplotlib.figure import Figure
from training import options, trainer_for

from isolayer import layers

NOISE = 0.25
CONTEXTS, GRID = (np.linspace(-end, end, 200, dtype=np.float32) for end in (1, 3))


def offset(context: np.ndarray) -> np.ndarray:
    return 0.5 * (context + 1) ** 2


def true_density(y: np.ndarray, context: np.ndarray) -> np.ndarray:
    bumps = sum(np.exp(-0.5 * ((y - side * offset(context)) / NOISE) ** 2) for side in (-1, 1))
    return bumps / (2 * NOISE * np.sqrt(2 * np.pi))


def drawn(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    context = rng.uniform(-1, 1, (count, 1))
    y = rng.normal(rng.choice([-1, 1], (count, 1)) * offset(context), NOISE)
    return y.astype(np.float32), context.astype(np.float32)


def main() -> int:
    given, held_out = options(__doc__, "conditional_density.png"), drawn(10_000, seed=1)
    best, gaps = np.log(true_density(*held_out)).mean(), []
    densities = {"truth": true_density(GRID, CONTEXTS[:, None])}
    for backend in given.backend:
        trainer = trainer_for(layers.SplineFlow(1, n_context=1), backend, "log_prob", sign=-1)
        trainer.fit(drawn(10_000, seed=0), steps=400, size=256, rate=5e-3)
        gaps.append(best - trainer.evaluate("log_prob", *held_out).mean())
        print(
            f"{backend}: held-out log-likelihood {best - gaps[-1]:.3f}; the truth's is {best:.3f}"
        )
        rows = np.zeros((len(CONTEXTS), 1))
        densities[backend] = trainer.evaluate("posterior", rows, 0, GRID, CONTEXTS[:, None])
    figure = Figure((3 * len(densities), 3), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(densities)), densities, strict=True):
        axes.pcolormesh(CONTEXTS, GRID, densities[name].T, cmap="Blues", vmax=1.6)
        axes.set(title=name, xlabel="context", ylabel="y")
    figure.savefig(given.plot)
    print(f"wrote {given.plot}")
    return 0 if max(gaps) <= 0.05 else 1


if __name__ == "__main__":
    sys.exit(main())
