"""A step of SGD on each layer of the gallery, beside its plain PyTorch version.

Each other file here has that version, and `pair(is_small)`. This gives the spec with the same
weights, the version, the inputs of each, and the version's gradients by the spec's paths.
"""

import importlib
import statistics
import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from isolayer import lower
from isolayer.cli.bench.timing import milliseconds_for, with_spread

NAMES = "fourier", "glow", "state_space", "unet", "equilibrium"
SECONDS, MOST = 12, 1.1


def step_of(model: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-6)

    def step() -> float:
        optimizer.zero_grad()
        outputs = model(*inputs)
        loss = sum(
            y.square().mean() for y in (outputs if isinstance(outputs, tuple) else [outputs])
        )
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def main(names: Sequence[str]) -> int:
    table, ratios = Table("layer", "PyTorch, ms", "isolayer / PyTorch", box=box.MARKDOWN), []
    for name in names:
        torch.manual_seed(0)
        pair = importlib.import_module(f"benchmarks.gallery.{name}").pair
        spec, peer, inputs, peer_inputs, _ = pair(is_small=False)
        steps = {"ours": step_of(lower(spec, "torch"), inputs), "peer": step_of(peer, peer_inputs)}
        np.testing.assert_allclose(*([step(), step()] for step in steps.values()), rtol=1e-4)
        times = milliseconds_for(steps, SECONDS)
        each = [*np.divide(times["ours"], times["peer"])]
        table.add_row(name, f"{statistics.median(times['peer']):.0f}", with_spread(each, 2))
        ratios.append(statistics.median(each))
    Console().print(table)
    return int(max(ratios) > MOST)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
