"""A `forward` without @shaped has a version for each set of shapes that it is called with."""

import functools
from collections.abc import Callable
from typing import Any


def overloaded(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Lets every version be reached by a call of the module, so that its hooks run."""

    @functools.wraps(forward)
    def chosen(self: Any, *args: Any, _overload: str | None = None, **kwargs: Any) -> Any:
        if _overload is None:
            return forward(self, *args, **kwargs)
        return getattr(self, _overload)(*args, **kwargs)

    return chosen


def overload(child: Any, name: str) -> Callable[..., Any]:
    """The child as that version. One that has been replaced is called as it is."""
    return functools.partial(child, _overload=name) if hasattr(child, name) else child
