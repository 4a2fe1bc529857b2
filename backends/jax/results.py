"""Named results that `jax.export` can serialise."""

import contextlib
from typing import Any

import jax

from isolayer.backends.runtime.results import named_tuple as plain_named_tuple


def named_tuple(name: str, *fields: str) -> Any:
    cls = plain_named_tuple(name, *fields)
    with contextlib.suppress(ValueError):  # another file has registered these names
        serialized = f"isolayer.{name}({', '.join(fields)})"
        jax.export.register_namedtuple_serialization(cls, serialized_name=serialized)
    return cls
