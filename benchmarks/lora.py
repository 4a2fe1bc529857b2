"""A LoRA step on PyTorch: `with_lora`, beside adapters written by hand around `nn.Linear`.

Both start from the same values, and must give the same losses. Memory is the rise of a fresh
process during a step, and needs Linux.
"""

import statistics
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import nn

from benchmarks.allocator import use_fresh_pages
from isolayer import lower, state, with_lora
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds, with_spread
from isolayer.layers import MLP

RANK, ALPHA, TOKENS, ROUNDS = 8, 16, (4, 128), 15
SIZES = {
    "576 x 576, 8 times": [576] * 9,
    "576 x 1536 and back, 3 times": [576, 1536] * 3 + [576],
    "2048 x 2048, twice": [2048] * 3,
}


class Adapted(nn.Module):
    """`base(x) + up(down(x)) * scale`."""

    def __init__(self, arrays: dict[str, np.ndarray], path: str) -> None:
        super().__init__()
        self.base, self.down, self.up = (
            linear(arrays[f"{path}.{name}"]) for name in ("weight", "weight_a", "weight_b")
        )
        self.base.bias = nn.Parameter(torch.tensor(arrays[f"{path}.bias"]))
        self.base.requires_grad_(False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x)) * (ALPHA / RANK)


def linear(weight: np.ndarray) -> nn.Linear:
    layer = nn.Linear(*weight.shape, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.tensor(weight.T.copy()))
    return layer


def steps_of(sizes: list[int]) -> dict[str, Callable[[], float]]:
    ours = lower(with_lora(MLP(sizes, "silu"), RANK, alpha=ALPHA), "torch")
    arrays = state(ours)
    parts = [x for i in range(len(sizes) - 1) for x in (Adapted(arrays, f"layers.{i}"), nn.SiLU())]
    x, y = torch.tensor(np.random.default_rng(0).standard_normal((2, *TOKENS, sizes[0]), "f"))

    def step_of(model: nn.Module) -> Callable[[], float]:
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

        def step() -> float:
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return step

    return {"isolayer": step_of(ours), "by hand": step_of(nn.Sequential(*parts[:-1]))}


def print_growth(name: str) -> None:
    use_fresh_pages()
    for step in steps_of(SIZES[name]).values():
        step()
        print(memory.growth(step))


def main() -> None:
    headings = "matrices", "by hand, ms", "time / by hand", "by hand, MB", "memory / by hand"
    table = Table(*headings, box=box.MARKDOWN)
    for name, sizes in SIZES.items():
        steps = steps_of(sizes)
        ours, theirs = ([step() for _ in range(5)] for step in steps.values())
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)
        assert ours[-1] < ours[0]
        times = milliseconds(steps, ROUNDS)
        command = [sys.executable, "-m", "benchmarks.lora", name]
        done = subprocess.run(command, check=True, capture_output=True, text=True)
        own, by_hand = map(float, done.stdout.split())
        table.add_row(
            *(name, f"{statistics.median(times['by hand']):.0f}"),
            with_spread(list(np.divide(times["isolayer"], times["by hand"])), 2),
            *(f"{by_hand / 1e6:.1f}", f"{own / by_hand:.2f}"),
        )
    Console(width=110).print(table)


if __name__ == "__main__":
    print_growth(sys.argv[1]) if sys.argv[1:] else main()
