"""`kernel`: a function of ops, for which Triton and CPU code may stand in."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, SupportsIndex, overload

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import active_run, running
from isolayer.spec.ir.sizes import Size
from isolayer.spec.kernel import Kernel
from isolayer.spec.ops.fused_ops import FUSED_OPS, FusedOp
from isolayer.spec.ops.primitives import literal_keyword
from isolayer.spec.ops.record import Trial, as_tensor
from isolayer.spec.tensor import Tensor

_NOT_TENSORS = ("int", "float", "bool", "str")


class KernelFunction(Kernel):
    """What `ops.kernel` gives: call it in a method, and attach parts to it."""

    def __init__(self, function: Callable[..., Any], parts: str | None, **options: Any) -> None:
        name = getattr(function, "__name__", "")
        super().__init__(name if name.isidentifier() else "kernel", **options)
        functools.update_wrapper(self, function, updated=())
        self._signature = inspect.signature(function)
        _check_declaration(self._definition.name, self._signature, self._definition.batched)
        # Passes know our ops by their names, which a user's function may share.
        name = f"kernel {self._definition.name.lstrip('_') or 'kernel'}"
        self._op = FusedOp(name, _by_names(function), {}, (), False, kernel=parts or self)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        name = self._definition.name
        run, call = active_run(name), self._signature.bind(*args, **kwargs)
        call.apply_defaults()
        keywords = {
            key: value if isinstance(value, Size) else literal_keyword(key, value)
            for key, value in call.kwargs.items()
        }
        given = ((k, x) for k, x in call.arguments.items() if k not in keywords)
        tensors = {key: as_tensor(x) for key, x in given if x is not None}
        if not tensors:
            raise SpecError(f"the kernel {name} was given no tensor. Pass at least one.")
        return run.fuse(self._op, call.arguments | tensors | keywords)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """By name, as a function is."""
        name = self._definition.name
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else super().__reduce_ex__(protocol)

    def _attach(self, role: str, function: Any, *options: Any) -> Any:
        if isinstance(self._op.kernel, str):
            raise SpecError(f"its parts are those of {self._op.kernel}. Attach this one there.")
        return super()._attach(role, function, *options)


@overload
def kernel(function: Callable[..., Any], /, **options: Any) -> KernelFunction: ...
@overload
def kernel(**options: Any) -> Callable[[Callable[..., Any]], KernelFunction]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, parts: str | None = None, **options: Any
) -> Any:
    """Lets your own Triton kernel or CPU function stand in for a function of ops, on every backend.

    The function is the meaning, and runs wherever no part does. Its positional arguments are
    tensors or None, and its keyword-only ones plain values or run-time sizes. Attach parts with
    `.triton`, `.cpu`, `.triton_backward` and `.cpu_backward`. The options are those of
    `isolayer.kernels.Kernel`; or `parts="module:name"` names such a kernel, which has the parts.

    >>> @ops.kernel
    ... def swiglu(x, gate):
    ...     return x * ops.silu(gate)
    >>> @swiglu.cpu
    ... def on_cpu(x, gate, out):
    ...     out[...] = x * gate / (1 + np.exp(-gate))
    >>> run(lambda: swiglu([2.0, 3.0], [0.0, 9.0])).round(1)
    array([ 0., 27.])
    """
    if running():
        raise SpecError("a kernel is declared inside a method. Declare it outside the class.")
    if parts and options:
        raise SpecError(f"give {', '.join(options)} to the Kernel that {parts} names.")
    if function is None:
        return functools.partial(KernelFunction, parts=parts, **options)
    return KernelFunction(function, parts, **options)


def with_trials(*trials: Trial) -> Callable[[KernelFunction], KernelFunction]:
    """Lists a kernel of ours among the records, whose trials the tests run."""

    def decorate(function: KernelFunction) -> KernelFunction:
        function._op = dataclasses.replace(function._op, trials=trials)
        FUSED_OPS[function._op.name] = function._op
        return function

    return decorate


def _by_names(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def composed(**arguments: object) -> Any:
        # Its own handles, since it may write to an argument.
        own = {k: x.handle() if isinstance(x, Tensor) else x for k, x in arguments.items()}
        call = inspect.BoundArguments(inspect.signature(function), own)
        return function(*call.args, **call.kwargs)

    return composed


def _check_declaration(name: str, signature: inspect.Signature, batched: tuple[str, ...]) -> None:
    arrays = []
    for parameter in signature.parameters.values():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise SpecError(f"the kernel {name} takes `{parameter}`. Give each parameter a name.")
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        annotation = getattr(parameter.annotation, "__name__", parameter.annotation)
        if annotation in _NOT_TENSORS or isinstance(parameter.default, int | float | str):
            raise SpecError(
                f"the kernel {name} takes `{parameter}` by position, as it would a tensor. "
                "Put a `*` before it."
            )
        arrays.append(parameter.name)
    if unknown := [each for each in batched if each not in arrays]:
        raise SpecError(f"batched names {unknown[0]!r}. The tensors of {name} are: {arrays}.")
