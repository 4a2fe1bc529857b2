"""Times each Triton kernel with other block sizes and warps, and writes a table of the winners.

The result, tilings.py, is to be copied over kernels/machinery/tilings.py. It launches through
PyTorch, which Triton's timer needs.
"""

import argparse
import functools
import multiprocessing
import re
import timeit
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from isolayer.kernels.machinery import tilings
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.ptx import resources_of
from isolayer.kernels.machinery.schedule import Schedule
from isolayer.kernels.machinery.tilings import TILINGS, Tiling
from isolayer.kernels.workloads import NODES, WORKLOADS, kernel_of, schedule_for

BLOCKS = {
    "edge_softmax": (256, 512, 1024),
    "edge_softmax backward": (256, 512, 1024),
    "gather_sum": (512, 1024, 2048),
    "gather_sum backward": (512, 1024, 2048),
    "grouped_matmul": (32, 64),
    "grouped_matmul backward": (32, 64),
    "keep_top_k short": (256, 512, 1024, 2048),
    "keep_top_k wide": (4096,),
    "keep_top_k long": (1024, 2048, 4096),
    "linear_cross_entropy": (32, 64),
    "linear_cross_entropy backward": (32, 64),
    "linear_recurrence": (512, 1024, 2048),
    "linear_recurrence backward": (512, 1024, 2048),
    "masked_product": (16, 32, 64),
    "masked_product backward": (16, 32, 64),
    "nearest_indices": (32, 64, 128),
    "segment_softmax": (256, 512, 1024),
    "segment_softmax backward": (256, 512, 1024),
    "sparse_matmul": (32, 64, 128),
    "sparse_matmul backward": (32, 64, 128),
    "spline": (512, 1024, 2048),
    "spline backward": (512, 1024, 2048),
    "top_k_product": (1024, 2048, 4096),
    "top_k_product backward": (512, 1024, 2048),
}
WARPS = (1, 2, 4, 8, 16)
_MOST_SHARED_MEMORY = 48 * 1024  # which every card gives
_MOST_FOR_A_WARP = 1024  # more would spill, and take long to compile
_NOISE = 0.03  # a rival must win by more than this share
# The interpreter is slow, so a rehearsal takes few rows of few kernels.
_REHEARSED, _REHEARSED_ROWS = ("keep_top_k short", "spline backward"), 70


class Card:
    def __init__(self) -> None:
        import torch

        from isolayer.backends.torch import bridge

        self.name = torch.cuda.get_device_name()
        self.architecture = bridge.gpu_architecture(torch.device("cuda"))
        self.rows: int | None = None

    def launcher(self, schedule: Schedule, arrays: list[np.ndarray]) -> Callable[[], Any]:
        import torch

        from isolayer.backends.torch.bridge import _launch_on_gpu

        tensors = [torch.from_numpy(x).cuda() for x in arrays]
        return lambda: _launch_on_gpu(schedule, tensors)

    def to_numpy(self, output: Any) -> np.ndarray:
        return output.cpu().numpy()

    def microseconds(self, run: Callable[[], Any]) -> float:
        from triton.testing import do_bench

        return 1000 * do_bench(run, warmup=5, rep=25, return_mode="median")


class Rehearsal(Card):
    def __init__(self) -> None:
        self.name, self.architecture, self.rows = "no GPU: a rehearsal", 90, _REHEARSED_ROWS

    def launcher(self, schedule: Schedule, arrays: list[np.ndarray]) -> Callable[[], Any]:
        from isolayer.kernels.machinery.interpreter import interpret

        return lambda: interpret(schedule, arrays)

    def to_numpy(self, output: Any) -> np.ndarray:
        return output

    def microseconds(self, run: Callable[[], Any]) -> float:
        return 1e6 * timeit.timeit(run, number=1)


def candidates(name: str) -> list[Tiling]:
    others = (
        Tiling(block, warps)
        for block in BLOCKS[name]
        for warps in WARPS
        if block <= _MOST_FOR_A_WARP * warps
    )
    return [*dict.fromkeys([TILINGS[name], *others])]


def _launch_with(name: str, tiling: Tiling, card: Card) -> Schedule:
    with mock.patch.dict(TILINGS, {name: tiling}):
        return schedule_for(name, rows=card.rows)


def _array(layout: Layout, position: int, width: int) -> np.ndarray:
    rng = np.random.default_rng(position)
    if layout.dtype == "bool":
        return rng.random(layout.shape) < 0.5
    if layout.dtype == "int32":  # the kept indices of each row, which must differ
        gap = width // layout.shape[-1]
        return np.int32(np.arange(layout.shape[-1]) * gap + rng.integers(gap, size=layout.shape))
    if layout.dtype == "int64":  # labels
        return rng.integers(width, size=layout.shape)
    return rng.standard_normal(layout.shape, np.float32)


def _inputs(name: str, card: Card) -> list[np.ndarray]:
    schedule = schedule_for(name, rows=card.rows)
    layouts = schedule.buffers[: schedule.inputs]
    is_graph = name.split()[0] in ("edge_softmax", "gather_sum", "segment_softmax")
    width = NODES if is_graph else layouts[0].shape[-1]
    return [_array(layout, at, width) for at, layout in enumerate(layouts)]


def _objection(name: str, tiling: Tiling, card: Card) -> str | None:
    """Why it may not win. This leaves its machine code in Triton's cache, for the timing."""
    launch, arrays = _launch_with(name, tiling, card), _inputs(name, card)
    try:
        resources = resources_of(launch, card.architecture)
        if resources.spills or resources.shared_memory > _MOST_SHARED_MEMORY:
            return f"spills {resources.spills} bytes, and shares {resources.shared_memory}"
        found = [*map(card.to_numpy, card.launcher(launch, arrays)())]
    except Exception as error:
        return f"did not run: {error}"
    usual = map(card.to_numpy, card.launcher(schedule_for(name, rows=card.rows), arrays)())
    for got, expected in zip(found, usual, strict=True):
        # Another order of sums may put a rare point in the spline's next bin.
        slack = kernel_of(name).definition.tolerance * np.abs(expected).max()
        if np.mean(~np.isclose(got, expected, 0, slack)) > (1e-4 if slack else 0):
            return "WRONG: its result differs from that of the table's tiling"
    return None


def _winner(name: str, objections: dict[Tiling, str | None], card: Card) -> Tiling:
    arrays, times = _inputs(name, card), {}
    for tiling, objection in objections.items():
        if not objection:
            run = card.launcher(_launch_with(name, tiling, card), arrays)
            times[tiling] = card.microseconds(run)
        print(f"{name}, {tiling}: {objection or f'{times[tiling]:.1f} us'}")
    best = min(times, key=times.__getitem__, default=TILINGS[name])
    is_noise = TILINGS[name] in times and times[best] > (1 - _NOISE) * times[TILINGS[name]]
    return TILINGS[name] if is_noise else best


def source_with(winners: dict[str, Tiling], card: str) -> str:
    source = Path(tilings.__file__).read_text("utf-8")
    for name, (block, warps) in winners.items():
        source = re.sub(rf'"{name}": Tiling\(.*\)', f'"{name}": Tiling({block}, {warps})', source)
    return re.sub(r"(?m)^(MEASURED_ON.*?=).*", lambda found: f'{found[1]} "{card}"', source)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", action="append", help="those that see the GPU")
    parser.add_argument("--output", type=Path, default=Path("reports/gpu"), metavar="DIR")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--processes", type=int, default=4, help="that compile at once")
    options = parser.parse_args()
    if "torch" not in (options.backend or ["torch"]):
        print("Nothing was swept, since Triton's timer needs PyTorch.")
        return 0
    card = Rehearsal() if options.rehearse else Card()
    options.output.mkdir(parents=True, exist_ok=True)
    winners, is_sound = {}, True
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        for name in _REHEARSED if options.rehearse else WORKLOADS:
            # All compile at once, and are timed only afterwards, when the card is idle.
            found = pool.map(functools.partial(_objection, name, card=card), candidates(name))
            objections = dict(zip(candidates(name), found, strict=True))
            is_sound &= not any("WRONG" in (text or "") for text in objections.values())
            is_sound &= None in objections.values()
            winners[name] = _winner(name, objections, card)
            print(f"{name}: the winner is {winners[name]}\n")
            (options.output / "tilings.py").write_text(source_with(winners, card.name), "utf-8")
    return 0 if is_sound else 1


if __name__ == "__main__":
    raise SystemExit(main())
