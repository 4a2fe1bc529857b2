"""`custom_gradient`: a function of ops with a gradient of the user's own."""

import functools
from collections.abc import Callable, Sequence

from isolayer.spec.errors import SpecError
from isolayer.spec.ir import dtypes
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.shapes import agree_shapes, show
from isolayer.spec.ops.creation import zeros_like
from isolayer.spec.ops.record import Operand, as_tensor, narrowed
from isolayer.spec.tensor import Tensor

_Function = Callable[..., Tensor]


def custom_gradient(
    backward: Callable[..., Operand | Sequence[Operand | None] | None],
) -> Callable[[_Function], _Function]:
    """Gives a function a backward pass of your own, like `torch.autograd.Function`.

    The rule is `backward(upstream, result, *arguments)`, where `upstream` is the result's
    cotangent. It returns a gradient for each tensor, or None for one that has none. Both functions
    are written with ops. Positional arguments are tensors; keywords are plain values, and both
    functions get them.

    >>> straight_through = ops.custom_gradient(lambda upstream, result, x: upstream)(ops.round)
    >>> run(lambda: straight_through([0.4, 1.6]))  # with gradient 1, where ops.round has 0
    array([0., 2.])
    """

    def decorate(function: _Function) -> _Function:
        if not callable(function):
            raise SpecError("write @ops.custom_gradient(backward), with the rule in brackets.")
        name = getattr(function, "__name__", "function")

        @functools.wraps(function)
        def with_rule(*arguments: Operand, **options: object) -> Tensor:
            tensors = [as_tensor(x) for x in arguments]
            floats = [i for i, x in enumerate(tensors) if dtypes.is_float(x.dtype)]
            order = floats + [i for i in range(len(tensors)) if i not in floats]

            def as_given(operands: tuple[Tensor, ...]) -> list[Tensor]:
                return [operands[order.index(i)] for i in range(len(order))]

            def forward(*operands: Tensor) -> list[Tensor]:
                result = function(*as_given(operands), **options)
                if not isinstance(result, Tensor) or not dtypes.is_float(result.dtype):
                    raise SpecError(
                        f"{name} has its own gradient, but returns {result!r}. Return one float "
                        "tensor; join several with ops.concat."
                    )
                return [as_tensor(result)]

            def pullback(upstream: Tensor, result: Tensor, *operands: Tensor) -> list[Tensor]:
                given = as_given(operands)
                found = backward(upstream, result, *(x.handle() for x in given), **options)
                gradients = found if isinstance(found, tuple | list) else (found,)
                if len(gradients) != len(given):
                    raise SpecError(
                        f"the gradient of {name} returns {len(gradients)} values for "
                        f"{len(given)} arguments. Return one for each, or None in its place."
                    )
                return [_checked_gradient(name, gradients[i], given[i]) for i in floats]

            if not floats:
                return function(*tensors, **options)
            operands = [tensors[i] for i in order]
            return active_run(name).with_gradient(name, forward, pullback, operands)

        return with_rule

    return decorate


def _checked_gradient(name: str, gradient: Operand | None, argument: Tensor) -> Tensor:
    if gradient is None:
        return zeros_like(argument)
    gradient = as_tensor(gradient)
    message = (
        f"the gradient of {name} has shape {show(gradient.shape)} for an argument of shape "
        f"{show(argument.shape)}. Sum over the axes that were broadcast."
    )
    agree_shapes(gradient.type.shape, argument.type.shape, message)
    return narrowed(gradient, argument)
