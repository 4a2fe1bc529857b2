"""Calls that can be timed, on PyTorch."""

from typing import Any

import torch

from isolayer.backends.live import timed_call
from isolayer.backends.live.timed_call import MethodCall, Work
from isolayer.backends.torch.arrays import from_numpy
from isolayer.spec.ir.nests import flatten

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_MOST_GRAPHS = 1 << 16  # past its own limit, torch.compile would run a function eagerly


class TimedCall(timed_call.TimedCall):
    compiler, is_usually_compiled = "torch.compile", False

    def __init__(self, work: Work, compiled: bool) -> None:
        self._function, self._backward = work.function, work.backward
        self._arrays = [from_numpy(x).to(DEVICE, copy=True) for x in work.arrays]
        floats = [x.requires_grad_(work.backward) for x in self._arrays if x.is_floating_point()]
        self._varied: list[Any] = [*floats, *work.trainables]
        if compiled:
            torch.compiler.config.recompile_limit = _MOST_GRAPHS
            torch.compiler.config.accumulated_recompile_limit = _MOST_GRAPHS
            self._function = torch.compile(work.function, dynamic=False)

    def __call__(self) -> torch.Tensor:
        with torch.set_grad_enabled(self._backward):
            y, *others = flatten(self._function(*self._arrays))[0]
            if sums := [x.sum() for x in (y, *others) if self._backward and x.requires_grad]:
                y = sum(sums[1:], sums[0])
                torch.autograd.grad(y, self._varied, allow_unused=True)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return y.detach()

    def peak_on_gpu(self) -> int:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self()
        return torch.cuda.max_memory_allocated() - before

    @staticmethod
    def gpu() -> str | None:
        return torch.cuda.get_device_name() if DEVICE == "cuda" else None

    @staticmethod
    def work_of(model: torch.nn.Module, call: MethodCall, backward: bool) -> Work:
        model.to(DEVICE).train(call.training)
        method = model if call.method == "forward" else getattr(model, call.method)
        arrays, trainables = [*call.arrays.values()], [*model.parameters()]
        return Work(lambda *given: method(**call.keywords(given)), arrays, backward, trainables)
