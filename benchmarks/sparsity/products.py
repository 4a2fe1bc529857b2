"""`MaskedDense` and `SparseLinear` beside dense layers, PyTorch's CSR tensors and SparseProp."""

import argparse
import importlib.util
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.allocator import use_fresh_pages
from benchmarks.kernels.calls import EagerWork, calls_of, own_work
from benchmarks.kernels.cases import BACKENDS, normal
from benchmarks.kernels.peers import masked_dense
from benchmarks.sparsity.steps import STEPS
from isolayer import init, lower
from isolayer.backends.live.timed_call import Work
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds
from isolayer.layers import Dense, MaskedDense, SparseLinear

_NEVER_SLOWER = 1 / 1.1  # allowing for noise


class Row(NamedTuple):
    name: str
    cells: list[str]  # for each backend
    target: str
    is_met: bool


class Problem(NamedTuple):
    kept: float
    rows: int = 256
    shape: tuple[int, int] = (2048, 2048)
    is_uneven: bool = False

    def __str__(self) -> str:
        uneven = ", uneven" if self.is_uneven else ""
        return "{:,} x {:,} to {:,}, {:.0%} kept{}".format(
            self.rows, *self.shape, self.kept, uneven
        )

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The input, the weight and the mask. If uneven, its first rows and columns are full."""
        rng, (n_in, n_out) = np.random.default_rng(0), self.shape
        scores = rng.random(self.shape)
        if self.is_uneven:
            scores *= np.outer(np.arange(n_in), np.arange(n_out))
        mask = scores <= np.quantile(scores, self.kept)
        return normal(self.rows, n_in), mask * normal(n_in, n_out) / n_in**0.5, mask

    def masked(self) -> MaskedDense:
        _, weight, mask = self.arrays()
        return MaskedDense(*self.shape, mask, "relu", weight)

    def sparse(self) -> SparseLinear:
        _, weight, mask = self.arrays()
        return SparseLinear(*self.shape, np.nonzero(mask), "relu", values=weight[mask])


def _medians(runs: Mapping[Any, Callable[[], Any]], rounds: int = 9) -> dict[Any, float]:
    """Each gives a loss, and all must give the same."""
    losses = [float(run()) for run in runs.values()]
    np.testing.assert_allclose(losses, losses[0], 1e-3)
    return {key: statistics.median(times) for key, times in milliseconds(runs, rounds).items()}


def _quickest(works: Mapping[Any, tuple[str, Work]]) -> dict[Any, float]:
    """Each in its quicker mode."""
    calls = {name: calls_of(*work, is_quick=True) for name, work in works.items()}
    times = _medians({(name, mode): x for name in calls for mode, x in calls[name].items()})
    return {name: min(times[name, mode] for mode in calls[name]) for name in calls}


def _faster(name: object, pairs: list[tuple[float, float]], least: float) -> Row:
    cells = [f"{peer / own:.1f} ({own:.1f} ms)" for own, peer in pairs]
    return Row(str(name), cells, f"{least:.2g}", all(peer / own >= least for own, peer in pairs))


def masked() -> Iterator[Row]:
    """How many times faster MaskedDense is than `where` and a dense product, with backward."""
    targets = {Problem(0.1): 3, Problem(0.02): 6, Problem(0.02, is_uneven=True): 6}
    targets |= {Problem(0.1, 1000, (768, 3072)): 3, Problem(0.02, 100, (5000, 1000)): 6}
    others = [Problem(0.3), Problem(1), Problem(0.1, 16), Problem(0.02, 1), Problem(1, 1)]
    for problem, least in (targets | dict.fromkeys(others, _NEVER_SLOWER)).items():
        (x, weight, mask), pairs = problem.arrays(), []
        for backend in BACKENDS:
            bias = np.zeros(weight.shape[1], np.float32)
            own = own_work(problem.masked(), [x], True, backend)
            peer = Work(masked_dense(backend, mask), [x, weight, bias], True)
            pairs.append((*_quickest({0: (backend, own), 1: (backend, peer)}).values(),))
        yield _faster(problem, pairs, least)


def training() -> Iterator[Row]:
    """How many times faster a whole AdamW step of SparseLinear is than one of Dense."""
    targets = {Problem(0.1): 3, Problem(0.02): 10, Problem(0.02, is_uneven=True): 10}
    for problem, least in targets.items():
        x, weight, _ = problem.arrays()
        specs = problem.sparse(), Dense(*problem.shape, "relu", weight)
        steps = ({spec: STEPS[b](lower(spec, b), x) for spec in specs} for b in BACKENDS)
        yield _faster(problem, [(*_medians(each, 15).values(),) for each in steps], least)


def _by_csr(x: np.ndarray, weight: np.ndarray) -> Work:
    import torch

    matrix = torch.tensor(weight.T).to_sparse_csr().requires_grad_()
    return EagerWork(lambda x: torch.relu(torch.sparse.mm(matrix, x.T).T), [x], True, [matrix])


def _by_sparseprop(x: np.ndarray, weight: np.ndarray) -> Work:
    import torch
    from sparseprop.modules.linear import SparseLinear

    layer = SparseLinear(torch.tensor(weight.T), torch.nn.Parameter(torch.zeros(weight.shape[1])))
    return EagerWork(lambda x: torch.relu(layer(x)), [x], True, [*layer.parameters()])


def peers() -> Iterator[Row]:
    """How many times faster each is than other sparse layers on PyTorch, with backward."""
    makers = {"CSR": _by_csr}
    if importlib.util.find_spec("sparseprop"):
        makers["SparseProp"] = _by_sparseprop
    for problem in Problem(0.1), Problem(0.02):
        x, weight, _ = problem.arrays()
        specs = {"MaskedDense": problem.masked(), "SparseLinear": problem.sparse()}
        own = {(k, b): (b, own_work(specs[k], [x], True, b)) for k in specs for b in BACKENDS}
        times = _quickest(own | {k: ("torch", make(x, weight)) for k, make in makers.items()})
        for layer, peer in ((layer, peer) for layer in specs for peer in makers):
            pairs = [(times[layer, backend], times[peer]) for backend in BACKENDS]
            yield _faster(f"{layer} over {peer}, {problem.kept:.0%} kept", pairs, 1)


_LARGE = """
import sys
from benchmarks.sparsity import products
print(products.memory_of_training(sys.argv[1]))
"""


def memory_of_training(backend: str) -> int | None:
    """From the spec on, in a process that has only imported."""
    for name in {"jax": ["optax"], "tensorflow": ["keras"]}.get(backend, ["torch._dynamo"]):
        importlib.import_module(name)

    def train() -> None:
        spec = SparseLinear(100_000, 100_000, 1_000_000)
        step = STEPS[backend](lower(spec, backend), normal(64, 100_000), is_inner=False)
        losses = [step() for _ in range(10)]
        assert losses[-1] < losses[0]

    return memory.growth(train)


def growth() -> Iterator[Row]:
    """Megabytes for ten steps of a large layer, and what ten times the connections cost."""
    commands = ([sys.executable, "-c", _LARGE, backend] for backend in BACKENDS)
    sizes = [int(subprocess.run(x, capture_output=True, check=True).stdout) / 1e6 for x in commands]
    name = "64 x 100,000 to 100,000, a million connections"
    yield Row(name, [f"{size:.0f}" for size in sizes], "500", max(sizes) < 500)
    use_fresh_pages()
    layers = {
        "SparseLinear": [SparseLinear(8192, 8192, n) for n in (500_000, 5_000_000)],
        "MaskedDense": [MaskedDense(4096, 4096, init.bernoulli(p)) for p in (0.01, 0.1)],
    }
    for name, specs in layers.items():
        times, sizes, x = [], [], normal(64, specs[0].n_in)
        for backend in BACKENDS:
            works = (own_work(spec, [x], True, backend) for spec in specs)
            few, many = ([*calls_of(backend, work, is_quick=True).values()][-1] for work in works)
            found = [*map(statistics.median, milliseconds({0: few, 1: many}, 5).values())]
            times.append(found[1] / found[0])
            sizes.append(memory.growth(many) / memory.growth(few))
        for what, ratios in ("time", times), ("memory", sizes):
            yield Row(f"{name}, {what}", [f"{x:.1f}" for x in ratios], "12", max(ratios) <= 12)


PARTS = {part.__name__: part for part in (masked, training, peers, growth)}


def main(only: str | None = None) -> bool:
    """Whether every target was met."""
    is_met = True
    for part in [PARTS[only]] if only else PARTS.values():
        table = Table("", *BACKENDS, "target", "", box=box.MARKDOWN)
        for row in part():
            table.add_row(row.name, *row.cells, row.target, "" if row.is_met else "missed")
            is_met &= row.is_met
        Console(width=130).print(part.__doc__, table)
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    sys.exit(not main(parser.parse_args().only))
