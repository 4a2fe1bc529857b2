"""`GraphConv` and `GraphAttention` beside PyTorch Geometric's layers, forward and backward.

All take turns in one process. The targets are against PyTorch Geometric as it comes, and the last
columns show it under torch.compile too. Without that package, the backends check each other.
"""

import argparse
import importlib.util
import statistics
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.allocator import use_fresh_pages
from benchmarks.kernels.calls import calls_of, own_work
from isolayer.backends import lower, state
from isolayer.backends.live.timed_call import Work
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds
from isolayer.layers import GraphAttention, GraphConv
from isolayer.spec import init

BACKENDS = ("torch", "jax", "tensorflow")
NODES, EDGES, FEATURES = 50_000, 1_000_000, 64
FASTER, SMALLER, MOST_GROWTH = 5, 3, 12  # the targets
_PEER, _ROUNDS = "PyG", 3
_BIAS = init.normal(0.1)
Row = tuple[list[str], bool]  # its cells, and whether it meets the targets


class Case(NamedTuple):
    name: str
    spec: GraphConv | GraphAttention
    is_power_law: bool = False


class Cost(NamedTuple):
    milliseconds: float
    bytes: int

    def over(self, other: "Cost") -> tuple[float, float]:
        return self.milliseconds / other.milliseconds, self.bytes / other.bytes


_CONV = GraphConv(FEATURES, FEATURES, bias=_BIAS)
_ATTENTION = GraphAttention(FEATURES, FEATURES, bias=_BIAS)
CASES = [
    Case("GraphConv", _CONV),
    Case("GraphConv, power law", _CONV, is_power_law=True),
    Case("GraphAttention", _ATTENTION),
    Case("GraphAttention, power law", _ATTENTION, is_power_law=True),
    Case("GraphAttention, 8 heads", GraphAttention(FEATURES, FEATURES // 8, 8, bias=_BIAS)),
]


def graph(edges: int, is_power_law: bool = False) -> list[np.ndarray]:
    """Under the power law, the node of rank r has a share 1 / r of the edges: the first has 9%."""
    rng, shares = np.random.default_rng(0), 1 / np.arange(1, NODES + 1)
    ends = rng.choice(NODES, (2, edges), p=shares / shares.sum() if is_power_law else None)
    return [rng.standard_normal((NODES, FEATURES), np.float32), ends]


def peer_work(
    spec: GraphConv | GraphAttention, inputs: Sequence[np.ndarray], backward: bool
) -> Work:
    import torch
    from torch_geometric.nn import GATConv, GCNConv

    own = {path: torch.tensor(x) for path, x in state(lower(spec, "numpy")).items()}
    arrays = {"lin.weight": own["weight"].T, "bias": own["bias"]}
    if isinstance(spec, GraphConv):
        layer = GCNConv(spec.n_in, spec.n_out)
    else:
        layer = GATConv(spec.n_in, spec.n_out, spec.heads)
        arrays |= {
            "att_src": own["source_attention"][None],
            "att_dst": own["target_attention"][None],
        }
    layer.load_state_dict(arrays)
    return Work(layer, inputs, backward, [*layer.parameters()])


def _works(case: Case, backends: Sequence[str], backward: bool) -> dict[str, tuple[str, Work]]:
    """By contender, its backend and its work."""
    inputs = graph(EDGES, case.is_power_law)
    works = {name: (name, own_work(case.spec, inputs, backward, name)) for name in backends}
    if importlib.util.find_spec("torch_geometric"):
        works[_PEER] = "torch", peer_work(case.spec, inputs, backward)
    return works


def _costs(works: dict[Any, tuple[str, Work]], is_quick: bool) -> dict[tuple[Any, str], Cost]:
    """By contender and mode."""
    runs = {
        (name, mode): call
        for name, (backend, work) in works.items()
        for mode, call in calls_of(backend, work, is_quick).items()
    }
    times = milliseconds(runs, _ROUNDS)
    return {
        k: Cost(statistics.median(times[k]), memory.growth(run) or 1) for k, run in runs.items()
    }


def _errors(case: Case, backends: Sequence[str]) -> dict[str, float]:
    """The largest difference from the last contender's result, as a share of its largest entry."""
    results = {
        name: np.asarray(next(iter(calls_of(backend, work, is_quick=True).values()))())
        for name, (backend, work) in _works(case, backends, backward=False).items()
    }
    expected = [*results.values()][-1]
    return {
        k: float(np.abs(y - expected).max() / np.abs(expected).max()) for k, y in results.items()
    }


def beside_peer(case: Case, backends: Sequence[str], is_quick: bool) -> Iterator[Row]:
    errors, costs = _errors(case, backends), _costs(_works(case, backends, True), is_quick)
    for at, ((name, mode), cost) in enumerate(costs.items()):
        row = ["" if at else case.name, name, mode, f"{cost.milliseconds:.0f}"]
        row += [f"{cost.bytes / 1e6:.0f}", f"{errors[name]:.0e}"]
        is_met = errors[name] < 1e-4
        for (other, how), peer in costs.items():
            if other == _PEER and name != _PEER:
                faster, smaller = peer.over(cost)
                row += [f"{faster:.1f}", f"{smaller:.1f}"]
                is_met &= how == "compiled" or (faster >= FASTER and smaller >= SMALLER)
        yield row, is_met


def growth(case: Case, backends: Sequence[str]) -> Iterator[Row]:
    inputs = {times: graph(times * EDGES) for times in (1, 10)}
    for backend in backends:
        works = {k: (backend, own_work(case.spec, x, True, backend)) for k, x in inputs.items()}
        costs = _costs(works, is_quick=True)
        for mode in dict.fromkeys(mode for _, mode in costs):
            ratios = costs[10, mode].over(costs[1, mode])
            cells = (f"{ratio:.1f}" for ratio in ratios)
            yield [case.name, backend, mode, *cells], max(ratios) <= MOST_GROWTH


def _shown(title: str, headings: Sequence[str], rows: Sequence[Row]) -> bool:
    table = Table(*headings, box=box.MARKDOWN)
    for cells, _ in rows:
        table.add_row(*cells)
    if rows:
        Console(width=160).print(title, table)
    return all(is_met for _, is_met in rows)


def main(arguments: Sequence[str] = ()) -> bool:
    """Whether every target was met."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=[case.name for case in CASES])
    parser.add_argument("--only", choices=["peer", "growth"])
    parser.add_argument("--quick", action="store_true", help="leave torch.compile out")
    parser.add_argument("--backend", action="append", help="default: those that are installed")
    options = parser.parse_args(arguments)
    backends = options.backend or [name for name in BACKENDS if importlib.util.find_spec(name)]
    cases = [case for case in CASES if case.name in (options.case or [case.name])]
    compared = cases if options.only != "growth" else []
    grown = [case for case in cases if options.only != "peer" and not case.is_power_law]

    title = f"{NODES:,} nodes, {EDGES:,} edges, {FEATURES} features. "
    if importlib.util.find_spec("torch_geometric"):
        title += f"The targets: {FASTER} times faster and {SMALLER} times smaller than {_PEER}."
    else:
        title += "To compare with PyTorch Geometric, run: pip install torch_geometric"
    headings = ["layer", "on", "mode", "ms", "MB", "differs by", "faster by", "smaller by"]
    headings += [] if options.quick else ["faster than compiled", "smaller than compiled"]
    rows = [row for case in compared for row in beside_peer(case, backends, options.quick)]
    is_ahead = _shown(title, headings, rows)
    use_fresh_pages()
    title = f"What ten times the edges cost. The limit is {MOST_GROWTH}."
    rows = [row for case in grown for row in growth(case, backends)]
    return _shown(title, ("layer", "on", "mode", "time", "memory"), rows) and is_ahead


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
