"""Imports each architecture, and compares it with its original on each backend, at other sizes.

python -m benchmarks.importing.sweep [NAME ...]
"""

import sys
import warnings
from typing import Any

import jax
import numpy as np
import tensorflow as tf
import torch

from benchmarks.importing.architectures import ARCHITECTURES
from isolayer import Layer, lower
from isolayer.importers import Importer
from isolayer.importers.examples import plain, tensors_in
from isolayer.importers.private import tree_leaves

LIMIT, SHARE = 1e-3, 0.95


def differences(
    spec: Layer, module: torch.nn.Module, arguments: dict[str, Any]
) -> dict[str, float]:
    """By backend, the largest in any result, as a share of that result's largest entry or of 1."""
    with torch.no_grad():
        result = plain(module.eval()(**arguments))
    given = {name: x.numpy() for name, x in arguments.items()}
    runs = {
        "torch": lambda model: torch.no_grad()(model.eval())(**given),
        "jax": lambda model: jax.jit(lambda model, given: model(**given))(model, given),
        "tensorflow": lambda model: tf.function(lambda x: model(**x), autograph=False)(given),
    }
    found = {}
    for backend, run in runs.items():
        ours = run(lower(spec, backend))
        ours = {key: ours[key] for key in result} if isinstance(result, dict) else ours
        pairs = zip(
            [x for x in tree_leaves(ours) if x is not None], tensors_in(result), strict=True
        )
        gaps = (
            np.abs(np.asarray(a) - b.numpy()).max() / max(b.abs().max().item(), 1) for a, b in pairs
        )
        found[backend] = float(np.max([*gaps]))
    return found


def agrees(name: str) -> bool:
    torch.manual_seed(0)
    make, arguments = ARCHITECTURES[name]
    try:
        imported = Importer().run(module := make(), (), arguments(False))
        found = differences(imported.spec, module, arguments(True))
    except Exception as error:
        print(f"{name}: {type(error).__name__}: {error}", flush=True)
        return False
    print(f"{name}: {', '.join(f'{k} {x:.0e}' for k, x in found.items())}", flush=True)
    return all(gap <= LIMIT for gap in found.values())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    outcomes = [*map(agrees, sys.argv[1:] or ARCHITECTURES)]
    print(f"{sum(outcomes)} of {len(outcomes)} agree on all three backends")
    sys.exit(sum(outcomes) < SHARE * len(outcomes))
