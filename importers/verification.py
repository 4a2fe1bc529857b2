"""Compares an imported spec with its original: results, gradients and buffers."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import nn

from isolayer import Layer, cast, lower
from isolayer.importers import private
from isolayer.importers.examples import Example, plain, resized, tensors_in
from isolayer.importers.rehearsal import in_mode
from isolayer.spec import SpecError

TOLERANCE = 1e-3  # of an array's largest entry
_STEPS = 1, 2, -1, -2, 4, 8, 16, 32, -32, 64
_aten = torch.ops.aten


class Difference(NamedTuple):
    size: float
    subject: str
    call: str

    def __str__(self) -> str:
        return f"{self.size:.1e}, in {self.subject} {self.call}"


class _WithoutChance(private.DispatchMode):
    """Each draw has one outcome, with which dropout keeps every entry, so the two can be compared."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, kind = op(*args, **kwargs or {}), op.overloadpacket
        if kind is _aten.native_dropout and args[2] and args[1] < 1:
            return args[0] / (1 - args[1]), result[1].fill_(True)
        if kind in (_aten.bernoulli, _aten.bernoulli_):
            return result.fill_(1)
        if kind in (_aten.rand, _aten.rand_like, _aten.randn, _aten.randn_like):
            return result.fill_(2**-10)
        return result


def _observed(
    module: nn.Module, args: Any, kwargs: Any, inputs: Sequence[torch.Tensor], dtype: torch.dtype, is_original: bool = False
) -> dict[str, torch.Tensor | None]:
    """Of a call that leaves the module as it is."""

    def own(x: torch.Tensor) -> torch.Tensor:
        return x.detach().to(dtype if x.is_floating_point() else x.dtype)

    weights = {k: own(x).requires_grad_(x.requires_grad) for k, x in module.named_parameters()}
    buffers = {k: own(x).clone() for k, x in module.named_buffers()}
    with _WithoutChance() if module.training else contextlib.nullcontext():
        results = tensors_in(plain(torch.func.functional_call(module, (weights, buffers), args, kwargs)))
    found: dict[str, Any] = {f"result {at}": y.detach() for at, y in enumerate(results)}
    wanted = {f"the gradient of {path}": x for path, x in weights.items() if x.requires_grad}
    wanted |= {f"the gradient of input {at}": x for at, x in enumerate(inputs) if x.requires_grad}
    ends, generator = [y for y in results if y.requires_grad], torch.Generator().manual_seed(0)
    upstream = [torch.randn(y.shape, generator=generator).to(y.dtype) for y in ends]
    with contextlib.suppress(*(RuntimeError,) * is_original):  # then it has no gradient to compare
        slopes = torch.autograd.grad(ends, [*wanted.values()], upstream, allow_unused=True) if ends and wanted else ()
        found |= dict.fromkeys(wanted) | dict(zip(wanted, slopes, strict=False))
    return found | {f"the buffer {path}": x for path, x in buffers.items()}


def _largest(x: torch.Tensor | None) -> float:
    if x is None or not x.numel():
        return 0
    largest = float(max(map(abs, x.aminmax()))) if x.is_floating_point() else 0.0
    return largest if largest < float("inf") else float(x.nan_to_num(0, 0, 0).abs().max())


def _gaps(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Iterator[tuple[float, str]]:
    """A gradient that should be 0, such as that of a key's bias, is only the others' rounding."""
    scales = {subject: _largest(x) for subject, x in theirs.items()}
    floor = 1e-3 * max((x for k, x in scales.items() if "gradient" in k), default=0)
    for subject in ours.keys() & theirs.keys():
        a, b = ours[subject], theirs[subject]
        scale = max(scales[subject], floor if "gradient" in subject else 0) or 1
        if a is None or b is None:
            yield max(_largest(a), _largest(b)) / scale, subject
        elif a.shape != b.shape:
            yield float("inf"), f"the shape of {subject}"
        elif a.numel():
            a, b = (x if x.is_floating_point() else x.float() for x in (a, b))
            gap = float((a - b).abs_().max())
            if not gap < float("inf"):
                is_same = (a == b) | (a.isnan() & b.isnan())
                gap = float((a - b).abs().nan_to_num(torch.inf).masked_fill(is_same, 0).max())
            yield gap / scale, subject


class Verifier:
    def __init__(self, module: nn.Module, spec: Layer, example: Example) -> None:
        self._module, self._example = module, example
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user's own `lower` will give them
            self.model = lower(spec, "torch", kernels="off")

    def _compared(self, arguments: dict[str, Any], training: bool, dtype: torch.dtype) -> tuple[float, str] | None:
        """None if the original refuses the call."""

        def given() -> tuple[dict[str, Any], list[torch.Tensor]]:
            def varied(x: Any) -> Any:
                return x.to(dtype, copy=True).requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x

            leaves = private.tree_map(varied, arguments)
            return private.tree_map(lambda x: x if x is None else x.clone(), leaves), tensors_in(leaves)

        copies, inputs = given()
        with in_mode(self._module, training), torch.enable_grad():
            try:
                theirs = _observed(self._module, *self._example.in_call(copies), inputs, dtype, True)
            except Exception:
                if arguments is self._example.arguments and dtype == torch.float32:
                    raise
                return None
            copies, inputs = given()
            ours = _observed(self.model.train(training), (), copies, inputs, dtype)
        return max(_gaps(ours, theirs), default=(0, "no result"))

    def difference(self, arguments: dict[str, Any], training: bool) -> Difference | None:
        """In a deep network rounding alone can flip a ReLU. So float64 decides where float32 differs."""
        found = self._compared(arguments, training, torch.float32)
        if found and found[0] > TOLERANCE:
            cast(self.model, "float64")
            try:
                found = self._compared(arguments, training, torch.float64) or found
            finally:
                cast(self.model, "float32")
        shapes = ", ".join(str([*x.shape]) for x in tensors_in(arguments))
        return found and Difference(*found, f"for {shapes} in {'training' if training else 'evaluation'}")

    def at_other_sizes(self, shapes: Sequence[tuple[Any, ...]], example: Mapping[Any, int], conditions: Sequence[Any]) -> Iterator[Difference]:
        """Once with each open size changed, and once with each at its least."""
        example = {size: example[size] for shape in shapes for size in shape if size in example}

        def fits(sizes: Mapping[Any, int]) -> bool:
            return min(sizes.values()) > 0 and all(x.subs(sizes) for x in conditions)

        changed, least = dict(example), dict(example)
        for symbol, size in example.items():
            changed[symbol] = next((size + n for n in _STEPS if fits(changed | {symbol: size + n})), size)
            least[symbol] = 1 if fits(least | {symbol: 1}) else size
        first = {symbol: 1 for symbol in itertools.islice(example, 1)}
        doubled = {symbol: 2 * size for symbol, size in example.items()}
        for options in (changed, doubled), (least, {**example, **first}):
            for sizes in (x for x in options if x != example and fits(x)):
                given = [[int(sympy.sympify(n).subs(sizes)) for n in shape] for shape in shapes]
                with contextlib.suppress(SpecError):  # it has refused the call, and that is no wrong result
                    if found := self.difference(resized(self._example.arguments, given), False):
                        yield found
                        break
