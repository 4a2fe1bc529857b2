"""`checkpoint`: a function that the backward pass computes again."""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.context import active_run
from isolayer.spec.ir.entries import described

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def checkpoint(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """The same function or child, which the backward pass computes again to save memory.

    Training then keeps what it is given, and none of its own activations. The second pass repeats
    the draws of the first, reads the buffers as that did, and assigns none. It takes and returns
    whatever `function` does.

    >>> gated = ops.checkpoint(lambda x, gain: x * ops.sigmoid(x) * gain)
    >>> run(lambda: gated(ops.arange(2.0), gain=10)).round(2)
    array([0.  , 7.31])
    """
    if not callable(function) or isinstance(function, type):
        given = f"the class {function.__name__}" if callable(function) else described(function)
        raise SpecError(
            f"ops.checkpoint got {given}. Give it a function or a child, and call what it "
            "returns: ops.checkpoint(self.block)(x)."
        )

    def recomputed(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with active_run("ops.checkpoint").recomputing():
            return function(*args, **kwargs)

    return recomputed
