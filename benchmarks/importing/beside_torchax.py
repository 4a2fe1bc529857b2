"""An imported model on JAX beside torchax's: a compiled call, and a compiled gradient.

torchax 0.0.13 needs PyTorch 2.11, so `make imports-torchax` gives this an environment of its own.
"""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import torchax
import transformers

from benchmarks.importing.speed import CASES, ROUNDS
from isolayer import lower
from isolayer.cli.bench.timing import milliseconds, with_spread
from isolayer.importers import Importer


class Logits(torch.nn.Module):
    """torchax cannot return transformers' records."""

    def __init__(self, module: torch.nn.Module, result: str) -> None:
        super().__init__()
        self.module, self.result = module, result

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.module(x)[self.result]


def runs(call: Callable[..., Any], weights: Any, rest: Any, x: Any) -> dict[str, Callable[[], Any]]:
    functions = {"call": call, "gradient": jax.grad(lambda *given: (call(*given) ** 2).mean())}
    return {
        name: lambda f=jax.jit(function): jax.block_until_ready(f(weights, rest, x))  # noqa: B008
        for name, function in functions.items()
    }


def is_no_slower(name: str) -> bool:
    torch.manual_seed(0)
    kind, result, make_input = CASES[name]
    module = Logits(getattr(transformers, kind).from_pretrained(name), result).eval()
    example = make_input()
    model = lower(Importer().run(module, (example[:2, ..., :64],), {}).spec, "jax")
    x, (arrays, function) = jax.numpy.asarray(example.numpy()), torchax.extract_jax(module)
    weights = {path: arrays.pop(path) for path, _ in module.named_parameters()}
    ours = runs(lambda own, model, x: model.bind(own)(x), model.params(), model, x)
    theirs = runs(lambda own, rest, x: function(own | rest, (x,)), weights, arrays, x)
    np.testing.assert_allclose(ours["call"](), theirs["call"](), atol=1e-3)
    medians = []
    for work in ours:
        times = milliseconds({"ours": ours[work], "theirs": theirs[work]}, ROUNDS)
        ratios = [*np.divide(times["ours"], times["theirs"])]
        usual = statistics.median(times["theirs"])
        print(f"{name}, {work}: {with_spread(ratios, 2)} of {usual:.0f} ms", flush=True)
        medians.append(statistics.median(ratios))
    return max(medians) <= 1


if __name__ == "__main__":
    sys.exit(not all([*map(is_no_slower, sys.argv[1:] or CASES)]))
