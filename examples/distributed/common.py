"""What the examples share: the batches, the single-device losses to match, and the verdict."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).parents[1]))
from models import classifier
from training import digits

from isolayer import lower, state

__all__ = ["BATCHES", "RATE", "classifier", "report"]

RATE = 0.5
_images, _, _labels, _ = digits()
BATCHES = [(_images[at : at + 64], _labels[at : at + 64]) for at in range(0, 640, 64)]


def report(engine: str, losses: Sequence[float], alone: Sequence[float], model: object) -> None:
    """Exits 1 unless the losses are those of one device, and the masks have held."""
    gap = np.abs(np.subtract(losses, alone)).max()
    before, after = state(lower(classifier, "numpy")), state(model)
    have_held = all(np.array_equal(after[path], before[path]) for path in after if "mask" in path)
    print(
        f"{engine}: the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}, within {gap:.1e} of "
        f"one device's. The masks are {'unchanged' if have_held else 'CHANGED'}."
    )
    if not (gap <= 1e-4 and have_held):
        sys.exit(1)
