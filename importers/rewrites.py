"""Changes calls as they are captured, where `torch.export` would lose something or fix a size."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from isolayer.importers import private
from isolayer.importers.examples import tensors_in

_RECURRENT = {
    torch.lstm: "lstm",
    torch.gru: "gru",
    torch.rnn_tanh: "rnn_tanh",
    torch.rnn_relu: "rnn_relu",
}
_MOST_TERMS = 60  # in one size
_WRITES = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"


@torch.library.custom_op("isolayer::recurrent", mutates_args=())
def _recurrent(
    kind: str,
    x: torch.Tensor,
    states: list[torch.Tensor],
    weights: list[torch.Tensor],
    directions: int,
    time_axis: int,
    dropout: float,
) -> list[torch.Tensor]:
    """PyTorch's own operators would unroll, and so fix the length."""
    raise NotImplementedError("it is only ever captured")


@_recurrent.register_fake
def _(kind: str, x: Any, states: Any, weights: Any, directions: int, *_: Any) -> Any:
    outputs = x.new_empty((*x.shape[:2], directions * states[0].shape[-1]))
    return [outputs, *map(torch.empty_like, states)]


class WithoutNeedlessBranches(TorchFunctionMode):
    """Answers those questions about values whose answer is known."""

    def __init__(self) -> None:
        super().__init__()
        self._draws: list[torch.Tensor] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in private.VALIDATIONS:
            return True
        # Layer drop, `if torch.rand([]) < rate`, with the usual rate of 0.
        is_less = function in (torch.Tensor.lt, torch.Tensor.__lt__)
        is_never = is_less and isinstance(args[1], int | float) and args[1] <= 0
        if is_never and any(args[0] is draw for draw in self._draws):
            return False
        result = function(*args, **kwargs or {})
        if function is torch.rand and result.ndim == 0:
            self._draws.append(result)
        return result


class IntricateSizeError(BaseException):
    """Not an `Exception`, so that no code of the module or of PyTorch catches it."""


def _check_sizes(result: Any) -> None:
    """Padding to windows doubles an expression in each block, and SymPy cannot keep up."""
    for size in (private.expression_of(n) for y in tensors_in(result) for n in y.shape):
        if not isinstance(size, int) and _count_of_terms(size) > _MOST_TERMS:
            raise IntricateSizeError


@functools.lru_cache(1024)
def _count_of_terms(size: Any) -> int:
    return 1 + sum(map(_count_of_terms, size.args))


class Rewrites(WithoutNeedlessBranches):
    def __init__(self, checks_sizes: bool) -> None:
        super().__init__()
        self._checks_sizes = checks_sizes
        self._without_gradient: dict[int, torch.Tensor] = {}

    def _detached(self, x: Any) -> Any:
        if not (torch.is_tensor(x) and (x.is_floating_point() or x.is_complex())):
            return x
        return x if id(x) in self._without_gradient else x.detach()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            function, args = torch.Tensor.copy_, (args[0].detach(), args[1].detach())
        # The decomposed graph would forget `torch.no_grad()`.
        is_stopped = not torch.is_grad_enabled() and not private.is_in_autograd_function()
        name = getattr(function, "__name__", "")
        is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        if is_stopped and name not in ("__get__", "__set__"):
            rest, kwargs = private.tree_map(self._detached, (args[is_write:], kwargs))
            args = *args[:is_write], *rest
        if function in _RECURRENT and len(args) == 9 and isinstance(args[3], bool):
            x, state, weights, _, _, dropout, train, both, batch_first = args
            options = 1 + both, int(batch_first), float(dropout * train)
            return tuple(_recurrent(_RECURRENT[function], x, tensors_in(state), weights, *options))
        if function is torch.cdist and (kwargs or {}).get("compute_mode", "").endswith("necessary"):
            # It would choose by the number of rows, and so limit that.
            kwargs = kwargs | {"compute_mode": "use_mm_for_euclid_dist"}
        result = super().__torch_function__(function, types, args, kwargs)
        if self._checks_sizes:
            _check_sizes(result)
        if is_stopped and name != "__get__" and not is_write:
            self._without_gradient |= {id(y): y for y in tensors_in(result)}
        return result


@contextlib.contextmanager
def with_open_len(module: nn.Module) -> Iterator[None]:
    """Python's own `len` gives only an int, so `len(x)` would fix the batch."""

    def length(x: Any) -> Any:
        return x.shape[0] if isinstance(x, torch.Tensor) and x.ndim else len(x)

    with contextlib.ExitStack() as undo:
        for kind in {type(each) for each in module.modules()}:
            members = getattr(inspect.unwrap(kind.forward), "__globals__", {})
            if "len" not in members and not members.get("__name__", "").startswith("torch."):
                members["len"] = length
                undo.callback(members.pop, "len")
        yield
