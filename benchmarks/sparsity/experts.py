"""`MixtureOfExperts` with its backward pass, beside running every expert and a PyTorch loop."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.allocator import use_fresh_pages
from benchmarks.kernels.calls import calls_of, own_work
from benchmarks.kernels.cases import BACKENDS, normal
from isolayer.backends import lower, state
from isolayer.backends.live.timed_call import Work
from isolayer.cli.bench import memory
from isolayer.cli.bench.timing import milliseconds
from isolayer.layers import MixtureOfExperts
from isolayer.spec import Tensor, ops, shaped

_GAIN, _BESIDE_LOOP, _TEN_TIMES, _NOISE = 5, 1.1, 12, 1.15


class Row(NamedTuple):
    name: str
    figures: list[float]  # for each backend
    least: float | None = None
    most: float | None = None

    @property
    def is_met(self) -> bool:
        return all((self.least or 0) <= x <= (self.most or np.inf) for x in self.figures)


class Case(NamedTuple):
    tokens: int
    sizes: tuple[int, int, int, int]  # n, hidden, experts and k
    is_uneven: bool = False

    def inputs(self) -> list[np.ndarray]:
        x = normal(self.tokens, self.sizes[0])
        if self.is_uneven:  # nearly all choose expert 0, half also 1, and some experts get none
            router = state(lower(MixtureOfExperts(*self.sizes), "numpy"))["router.weight"]
            shifts = np.zeros(self.sizes[2])
            shifts[:2], shifts[-4:] = (6, 2), -9
            x += (shifts @ np.linalg.pinv(router)).astype(np.float32)
        return [x]


CASES = {
    "16 experts, top 2, 4,096 x 512, hidden 1,024": Case(4096, (512, 1024, 16, 2)),
    "the same, very uneven": Case(4096, (512, 1024, 16, 2), is_uneven=True),
    "64 experts, top 4, 2,048 x 256, hidden 384": Case(2048, (256, 384, 64, 4)),
}


class EveryExpert(MixtureOfExperts):
    """The same function, as two dense products with most gates at 0."""

    @shaped("tokens n")
    def forward(self, x: Tensor) -> Tensor:
        gates, chosen = self.route(x)
        gates = ops.sum(gates[..., None] * ops.one_hot(chosen, self.experts), -2)
        hidden = ops.relu(x @ ops.reshape(ops.moveaxis(self.up.weight, 0, 1), (self.n, -1)))
        hidden = ops.reshape(hidden, (x.shape[0], self.experts, -1)) * gates[..., None]
        return ops.reshape(hidden, (x.shape[0], -1)) @ ops.reshape(self.down.weight, (-1, self.n))


def torch_loop(spec: MixtureOfExperts, inputs: list[np.ndarray]) -> Work:
    """Each expert has its own parameters, and one gather serves all, so no gradient is padded."""
    arrays = {k: torch.tensor(x) for k, x in state(lower(spec, "torch")).items()}
    router = arrays["router.weight"].requires_grad_()
    ups, downs = ([x.requires_grad_() for x in arrays[f"{k}.weight"]] for k in ("up", "down"))

    def forward(x: torch.Tensor) -> torch.Tensor:
        gates, chosen = (x @ router).softmax(-1).topk(spec.k)
        order = chosen.flatten().argsort()
        counts, tokens = chosen.flatten().bincount(minlength=spec.experts), order // spec.k
        parts = x.index_select(0, tokens).split(counts.tolist())
        results = [(part @ a).relu() @ b for part, a, b in zip(parts, ups, downs, strict=True)]
        weighted = torch.cat(results) * gates.flatten()[order, None]
        return torch.zeros_like(x).index_add_(0, tokens, weighted)

    return Work(forward, inputs, True, [router, *ups, *downs])


def _usual(backend: str, work: Work) -> Callable[[], Any]:
    """Eager on PyTorch, as the loop must be; under `jit` or `tf.function` elsewhere."""
    calls = calls_of(backend, work, is_quick=True)
    return calls.get("compiled") or calls["eager"]


def _medians(runs: Mapping[Any, Any], rounds: int, calls: int = 1) -> dict[Any, float]:
    return {key: statistics.median(t) for key, t in milliseconds(runs, rounds, calls).items()}


def _assert_same_numbers(works: Mapping[tuple[str, str], Work]) -> None:
    first, *others = (
        np.asarray(_usual(backend, work._replace(backward=False))())
        for (_, backend), work in works.items()
    )
    for y in others:
        # Rounding may send a token whose scores nearly tie to another expert.
        is_close = np.isclose(y, first, 1e-3, 1e-4 * np.abs(first).max()).all(-1)
        assert is_close.mean() > 0.999, f"{np.sum(~is_close)} tokens differ"


def speed(case: Case, rounds: int) -> Iterator[Row]:
    spec, inputs = MixtureOfExperts(*case.sizes), case.inputs()
    works = {("loop", "torch"): torch_loop(spec, inputs)}
    for backend in BACKENDS:
        works["auto", backend] = own_work(spec, inputs, True, backend)
        works["off", backend] = own_work(spec, inputs, True, backend, "off")
        works["every", backend] = own_work(EveryExpert(*case.sizes), inputs, True, backend)
    _assert_same_numbers(works)
    runs = {key: _usual(key[1], work) for key, work in works.items()}
    slow = {key: runs.pop(key) for key in works if key[0] in ("off", "every")}
    times = _medians(runs, rounds) | _medians(slow, 1)
    own, plain, every = (
        np.array([times[k, b] for b in BACKENDS]) for k in ("auto", "off", "every")
    )
    yield Row("ms", [*own])
    yield Row('ms with kernels="off"', [*plain])
    yield Row("ms for every expert", [*every])
    yield Row("faster than every expert", [*every / own], least=_GAIN)
    loop = times["loop", "torch"]
    yield Row(f"time over the loop's {loop:.0f} ms", [*own / loop], most=_BESIDE_LOOP)


def scaling(rounds: int) -> Iterator[Row]:
    use_fresh_pages()
    spec, times, sizes = MixtureOfExperts(256, 512, 16, 2), [], []
    for backend in BACKENDS:
        works = {n: own_work(spec, [normal(n * 8192, spec.n)], True, backend) for n in (1, 10)}
        runs = {n: _usual(backend, work) for n, work in works.items()}
        found = _medians(runs, min(rounds, 3))
        times.append(found[10] / found[1])
        peaks = {n: max(memory.growth(run) for _ in range(2)) for n, run in runs.items()}
        sizes.append(peaks[10] / peaks[1])
    yield Row("time", times, most=_TEN_TIMES)
    yield Row("memory", sizes, most=_TEN_TIMES)


def small_inputs(rounds: int) -> Iterator[Row]:
    for tokens, sizes in [
        (1, (16, 32, 4, 2)),
        (256, (16, 32, 4, 2)),
        (4096, (16, 32, 256, 2)),
        (1, (256, 512, 16, 2)),
        (64, (128, 256, 8, 2)),
    ]:
        spec, inputs, ratios = MixtureOfExperts(*sizes), [normal(tokens, sizes[0])], []
        for backend in BACKENDS:
            runs = {
                k: _usual(backend, own_work(spec, inputs, True, backend, k))
                for k in ("auto", "off")
            }
            times = _medians(runs, 2 * rounds, 5)
            ratios.append(times["auto"] / times["off"])
        yield Row(
            "{2} experts, top {3}, {4:,} x {0}, hidden {1}".format(*sizes, tokens),
            ratios,
            most=_NOISE,
        )


def main(only: str = "", rounds: int = 7) -> bool:
    """Prints the table, and says whether every target was met."""
    parts = {name: speed(case, rounds) for name, case in CASES.items()}
    parts['"auto" over "off", for small inputs'] = small_inputs(rounds)
    parts["ten times the tokens"] = scaling(rounds)  # last, since it changes the allocator
    table, is_met = Table("MixtureOfExperts", *BACKENDS, "target", box=box.MARKDOWN), True
    for name in (name for name in parts if only in name):
        table.add_row(name)
        for row in parts[name]:
            target = f">= {row.least}" if row.least else f"<= {row.most}" if row.most else ""
            figures = (f"{x:.2f}" if target else f"{x:.0f}" for x in row.figures)
            table.add_row(f"  {row.name}", *figures, target if row.is_met else f"{target} MISSED")
            is_met &= row.is_met
    Console(width=120).print(table)
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the parts whose names hold this text")
    parser.add_argument("--rounds", type=int, default=7)
    sys.exit(not main(**vars(parser.parse_args())))
