"""The driver of PyTorch modules."""

import io
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
import torch

from isolayer.backends.torch import arrays, private
from isolayer.conformance.checks.experiments import EAGER, SGD
from isolayer.conformance.workers.drivers import base
from isolayer.conformance.workers.drivers import second_device as stand_in
from isolayer.conformance.workers.drivers.base import Invocation, Outcome
from isolayer.spec.ir.values import Array

_MOST_GRAPHS = 1 << 16  # past its own limit, torch.compile would stop compiling


class Driver(base.Driver[torch.nn.Module, torch.Tensor, torch.device]):
    compilers, deep_compilers = ("aot_eager",), ("inductor",)
    wanted = "a torch.nn.Module"
    _last_compiled: ClassVar[type | None] = None
    _gpu: ClassVar[torch.device | None] = None

    def __init__(self, make: Callable[..., torch.nn.Module], paths: Collection[str]) -> None:
        super().__init__(make, paths)
        # A port stays on the CPU, so that a tensor which it leaves behind fails `placement` alone.
        self._home = self._gpu if self.is_generated else None
        if self._home:
            self.move(self._home)

    def _is_a_model(self) -> bool:
        return isinstance(self.model, torch.nn.Module)

    @staticmethod
    def prepare() -> list[str]:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        torch.compiler.config.recompile_limit = _MOST_GRAPHS
        torch.compiler.config.accumulated_recompile_limit = _MOST_GRAPHS
        if torch.cuda.is_available():
            Driver._gpu = torch.device("cuda", 0)
        else:
            stand_in.register()
        return [*map(torch.cuda.get_device_name, range(torch.cuda.device_count()))]

    @contextmanager
    def second_device(self) -> Iterator[tuple[torch.device, str]]:
        if self._home:
            yield torch.device("cpu"), f"cpu, moved from {self._home}"
        elif self._gpu:
            yield self._gpu, torch.cuda.get_device_name(self._gpu)
        else:
            with stand_in.Active():
                yield stand_in.register(), "a second device, emulated on the CPU"

    @staticmethod
    def to_numpy(array: torch.Tensor) -> Array:
        return np.array(arrays.to_numpy(array) if isinstance(array, torch.Tensor) else array)

    @staticmethod
    def device_of(array: torch.Tensor) -> torch.device:
        return array.device

    def write(self, arrays: Mapping[str, Array]) -> None:
        for path, values in arrays.items():
            torch.as_tensor(self.array(path)).detach().copy_(_tensor(values))

    def trainables(self) -> set[str]:
        paths, named = self._paths_by_id(), self.model.named_parameters()
        return {paths.get(id(array), name) for name, array in named if array.requires_grad}

    def move(self, device: torch.device) -> None:
        self.model.to(device)

    def cast(self, dtype: str, fixed: Collection[str]) -> None:
        self.model.to(getattr(torch, dtype))

    def restore(self, source: Self) -> None:
        file = io.BytesIO()
        torch.save(source.model.state_dict(), file)
        file.seek(0)
        self.model.load_state_dict(torch.load(file, weights_only=True))

    def differentiate(
        self, call: Invocation, execution: str, device: torch.device | None = None
    ) -> Outcome[torch.Tensor]:
        device = device or self._home
        tensors = {name: _tensor(array, device) for name, array in call.arrays().items()}
        varied = {name: tensors[name].requires_grad_() for name in call.float_names()}
        self.model.train(call.training)
        self.model.zero_grad()
        args, kwargs = call.split(tensors)
        with torch.set_grad_enabled(any(g is not None for g in call.upstream)):
            result = self._method(call.method, execution)(*args, **kwargs)
        outputs = base.as_outputs(result, call.result)
        pairs = [(y, g) for y, g in base.with_upstream(outputs, call.upstream) if y.requires_grad]
        results = [y.detach().clone() for y in outputs]
        torch.autograd.backward([y for y, _ in pairs], [_tensor(g).to(y) for y, g in pairs])
        return Outcome(
            results,
            {name: tensor.grad for name, tensor in varied.items()},
            {path: getattr(self.array(path), "grad", None) for path in self.paths},
            [
                name
                for name, array in call.arrays().items()
                if self.to_numpy(tensors[name]).tobytes() != array.tobytes()
            ],
            tracked=[p for p in self.paths if getattr(self.array(p), "requires_grad", False)],
        )

    def _method(self, name: str, execution: str) -> Callable[..., object]:
        method = base.bound_method(self.model, name)
        if execution == EAGER:
            return method
        if Driver._last_compiled is not type(self.model):  # models of one class share their graphs
            torch.compiler.reset()
            Driver._last_compiled = type(self.model)
        return torch.compile(method, fullgraph=self.is_generated, dynamic=False, backend=execution)

    def train(self) -> None:
        if parameters := list(self.model.parameters()):
            optimizer = torch.optim.SGD(parameters, SGD.rate, SGD.momentum, 0, SGD.weight_decay)
            for _ in range(SGD.steps):
                optimizer.step()

    def record(self, call: Invocation) -> tuple[Outcome[torch.Tensor], Iterable[torch.Tensor]]:
        with _Recording() as recording:
            return self.differentiate(call, EAGER), recording.tensors


def _tensor(array: Array, device: torch.device | None = None) -> torch.Tensor:
    """A copy with the same strides."""
    if array.flags.c_contiguous:
        return arrays.from_numpy(array.copy()).to(device)
    strides = [stride // array.itemsize for stride in array.strides]
    length = 1 + sum((size - 1) * step for size, step in zip(array.shape, strides, strict=True))
    memory = np.lib.stride_tricks.as_strided(array, (length,), (array.itemsize,))
    return arrays.from_numpy(memory.copy()).to(device).as_strided(array.shape, strides)


class _Recording(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[torch.Tensor] = []

    def __torch_dispatch__(
        self, op: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        result = op(*args, **(kwargs or {}))
        leaves = private.tree_leaves(result)
        self.tensors += [x.detach().clone() for x in leaves if isinstance(x, torch.Tensor)]
        return result
