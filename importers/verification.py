"""Compares an imported spec with its original: results, gradients and buffers."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from isolayer.backends import cast, lower
from isolayer.importers import private
from isolayer.importers.drafts import Draft
from isolayer.importers.examples import Example, plain, resized, tensors_in
from isolayer.importers.operators.draws import WithoutChance
from isolayer.importers.rehearsal import in_mode
from isolayer.importers.state import on_copies
from isolayer.spec import SpecError

TOLERANCE = 1e-3  # of an array's largest entry
_NOTHING = 1e-9  # An array that should be 0 is only rounding, which in float64 is far below this.
_NOT_COPIED = (
    "The spec's file gets your functions and classes, and the numbers and texts that they name. "
    "Beside those they can use only `np`, `math` and isolayer's names, without `as`."
)
_STEPS = 1, 2, -1, -2, 4, 8, 16, 32, -32, 64
_LOUD = 2.0**16  # A gradient of this size shows whether a backward pass clips it.


class UnrunnableError(Exception):
    """The spec refuses to be built, or refuses a call."""


class Difference(NamedTuple):
    size: float
    subject: str
    call: str

    def __str__(self) -> str:
        return f"{self.size:.1e}, in {self.subject} {self.call}"


class _WithPlainStrides(private.DispatchMode):
    """PyTorch's batch norm on the CPU has wrong gradients for some strides of an axis of size 1."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.native_batch_norm_backward.default:
            args = *(x.reshape(-1).view(x.shape) for x in args[:2]), *args[2:]
        return op(*args, **kwargs or {})


class _Trial(NamedTuple):
    arguments: dict[str, Any]
    training: bool
    with_gradients: bool = True
    is_repeated: bool = False  # a second call shows whatever the first has left behind


def _observed(
    module: nn.Module,
    call: Callable[[Any], Any],
    trial: _Trial,
    dtype: torch.dtype,
    varies: bool,
    is_original: bool = False,
) -> dict[str, torch.Tensor | None]:
    """Of calls that leave the module as it is. `call` gives their `args` and `kwargs`."""

    def own(x: torch.Tensor) -> torch.Tensor:
        copy = x.detach().to(dtype if x.is_floating_point() else x.dtype)
        return nn.Parameter(copy, x.requires_grad) if isinstance(x, nn.Parameter) else copy.clone()

    def results_of(arguments: dict[str, Any], with_gradients: bool) -> list[torch.Tensor]:
        args, kwargs = call(arguments)
        with WithoutChance(), torch.set_grad_enabled(with_gradients):
            return tensors_in(plain(module(*args, **kwargs)))

    arguments, inputs = _varied(trial.arguments, dtype, varies)
    with on_copies(module, own):
        shapes = {path: x.shape for path, x in module.named_buffers()}
        results = results_of(arguments, trial.with_gradients)
        found = {f"result {at}": y.detach().clone() for at, y in enumerate(results)}
        if trial.with_gradients:
            found |= _gradients(results, dict(module.named_parameters()), inputs, is_original)
        if trial.is_repeated:
            later = results_of(_scaled(trial.arguments, dtype), False)
            found |= {f"result {at} of a second call": y for at, y in enumerate(later)}
        if trial.is_repeated and trial.training:
            module.eval()
            later = results_of(_scaled(trial.arguments, dtype), False)
            found |= {f"result {at} of an evaluation afterwards": y for at, y in enumerate(later)}
        # One that takes another shape is a table that each call can work out again.
        kept = {path: x for path, x in module.named_buffers() if x.shape == shapes.get(path)}
    return {**found, **{f"the buffer {path}": x.detach() for path, x in kept.items()}}


def _gradients(
    results: Sequence[torch.Tensor],
    weights: Mapping[str, torch.Tensor],
    inputs: Sequence[torch.Tensor],
    is_original: bool,
) -> dict[str, Any]:
    found: dict[str, Any] = {}
    wanted = {f"the gradient of {path}": x for path, x in weights.items() if x.requires_grad}
    wanted |= {f"the gradient of input {at}": x for at, x in enumerate(inputs) if x.requires_grad}
    ends = [y for y in results if y.requires_grad]
    upstream = [_upstream(y, seed) for seed, y in enumerate(results) if y.requires_grad]
    with contextlib.ExitStack() as stack:
        if is_original:
            stack.enter_context(contextlib.suppress(RuntimeError))  # then it has none to compare
            stack.enter_context(_WithPlainStrides())
        slopes = (
            torch.autograd.grad(ends, [*wanted.values()], upstream, allow_unused=True)
            if ends and wanted
            else ()
        )
        found |= dict.fromkeys(wanted) | {
            k: x if x is None else x.to_dense() / _LOUD
            for k, x in zip(wanted, slopes, strict=False)
        }
    return found


def _upstream(y: torch.Tensor, seed: int) -> torch.Tensor:
    """Each result has a seed, since only one side may give another a gradient."""
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(seed)).to(y.dtype) * _LOUD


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
        scale = max(scales[subject], floor if "gradient" in subject else 0, _NOTHING)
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
    def __init__(self, module: nn.Module, example: Example, draft: Draft) -> None:
        self._module, self._example, self._draft = module, example, draft
        sizes = (size for shape in draft.shapes for size in shape)
        self._sizes = {x: draft.limits.example[x] for x in sizes if x in draft.limits.example}
        with _running_ours():
            self.spec = draft.spec()
            self.model = lower(self.spec, "torch", kernels="off")
        self._varies = True  # whether the arguments get gradients, which PyTorch may refuse
        self._is_differentiable = True

    def notes(self) -> Iterator[str]:
        if not self._is_differentiable:
            yield "the module's own backward pass fails, so gradients were not compared."
        ours, theirs = self.model.state_dict().keys(), self._module.state_dict().keys()
        for side, paths in ("spec", ours - theirs), ("module", theirs - ours):
            if paths:
                yield f"only the {side}'s `state_dict` has {', '.join(sorted(paths))}."

    def _compared(self, trial: _Trial, dtype: torch.dtype) -> tuple[float, str] | None:
        """None if the original refuses the call."""
        how = trial, dtype, self._varies
        with in_mode(self._module, trial.training):
            try:
                theirs = _observed(self._module, self._example.in_call, *how, is_original=True)
            except Exception:
                return None
        with _running_ours(), torch.random.fork_rng([]):
            ours = _observed(self.model.train(trial.training), lambda given: ((), given), *how)
        if any("gradient" in x for x in ours) and not any("gradient" in x for x in theirs):
            self._is_differentiable = False
        return max(_gaps(ours, theirs), default=(0, "no result"))

    def _difference(self, trial: _Trial) -> Difference | None:
        """Rounding alone can flip a ReLU, so float64 decides where float32 differs."""
        found = self._compared(trial, torch.float32)
        if found and found[0] > TOLERANCE:
            cast(self.model, "float64")
            try:
                found = self._compared(trial, torch.float64) or found
            finally:
                cast(self.model, "float32")
        shapes = ", ".join(str([*x.shape]) for x in tensors_in(trial.arguments))
        mode = "training" if trial.training else "evaluation"
        return found and Difference(*found, f"for {shapes} in {mode}")

    def at_the_example(self) -> Difference:
        trial = _Trial(self._example.arguments, False, is_repeated=True)
        if not (found := self._difference(trial)):
            self._varies = False
            found = self._difference(trial)
        if not found:
            raise UnrunnableError("the module runs only once, or only under torch.no_grad().")
        return found

    def in_training(self, arguments: dict[str, Any]) -> Iterator[Difference]:
        return filter(None, [self._difference(_Trial(arguments, True, is_repeated=True))])

    def _fits(self, sizes: Mapping[Any, int]) -> bool:
        return min(sizes.values()) > 0 and all(x.subs(sizes) for x in self._draft.limits.conditions)

    def _at(
        self, sizes: Mapping[Any, int], training: bool, with_gradients: bool = False
    ) -> Difference | None:
        """None too if the spec refuses the call, which is no wrong result."""
        if sizes == self._sizes or not self._fits(sizes):
            return None
        arguments = resized(self._example.arguments, self._draft.shapes_at(sizes))
        with contextlib.suppress(UnrunnableError):
            return self._difference(_Trial(arguments, training, with_gradients))
        return None

    def at_other_sizes(self, training: bool) -> Iterator[Difference]:
        changed = dict(self._sizes)
        for symbol, size in self._sizes.items():
            others = (size + n for n in _STEPS if size + n > 1)
            changed[symbol] = next((n for n in others if self._fits(changed | {symbol: n})), size)
        doubled = {symbol: 2 * size for symbol, size in self._sizes.items()}
        how = training, not training  # the gradients are most of the time
        return filter(None, [self._at(changed, *how) or self._at(doubled, *how)])

    def limits_on_small_sizes(self) -> Iterator[Any]:
        """A size inside may be 1 where no argument's is, and change what `squeeze` does."""
        for symbol in self._sizes:
            for size in self._draft.limits.turning_points(symbol):
                seen = self._at(self._sizes | {symbol: size}, False)
                if seen and seen.size > TOLERANCE:
                    yield symbol >= size + 1
                    break

    def sizes_that_differ_at_one(self, training: bool, known: Collection[Any] = ()) -> list[Any]:
        """Each is tried alone, then with each other, and then all at once."""
        found: list[Any] = []
        symbols = [x for x in self._sizes if x not in known]
        for count in sorted({1, 2, len(symbols)} - {0}):
            for ones in itertools.combinations(symbols, count):
                if {*found}.isdisjoint(ones):
                    seen = self._at(self._sizes | dict.fromkeys(ones, 1), training)
                    found += ones if seen and seen.size > TOLERANCE else ()
        return found


def _varied(
    arguments: dict[str, Any], dtype: torch.dtype, varies: bool
) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """Copies that a call may write to, and the tensors that get their gradients."""

    def leaf(x: Any) -> Any:
        is_float = x is not None and x.is_floating_point()
        return x.to(dtype, copy=True).requires_grad_(varies) if is_float else x

    leaves = private.tree_map(leaf, arguments)
    return private.tree_map(lambda x: x if x is None else x.clone(), leaves), tensors_in(leaves)


def _scaled(arguments: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """With other floats, or a module that keeps its first input would seem to keep nothing."""

    def other(x: Any) -> Any:
        return x if x is None else x.to(dtype) * 0.75 if x.is_floating_point() else x.clone()

    return private.tree_map(other, arguments)


@contextlib.contextmanager
def _running_ours() -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        advice = f"\n{_NOT_COPIED}" if "NameError" in str(error) else ""
        raise UnrunnableError(f"{error}{advice}") from error
    except NameError as error:
        raise UnrunnableError(f"{error}. {_NOT_COPIED}") from error
