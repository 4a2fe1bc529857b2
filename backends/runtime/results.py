"""The classes of methods' named results."""

import collections
import functools
from typing import Any


@functools.cache
def named_tuple(name: str, *fields: str) -> Any:
    """One class for these names, on which a pickle can rely in any process."""

    def reduce(self: Any) -> Any:
        return _unpickled, (name, fields, tuple(self))

    make: Any = collections.namedtuple
    cls = make(name, fields, rename=True)
    cls.__reduce__ = reduce
    return cls


def _unpickled(name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return named_tuple(name, *fields)(*values)
