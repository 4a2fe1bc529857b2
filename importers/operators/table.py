"""The table from PyTorch's operators to our ops.

An entry is a Python expression over the operator's arguments, or a function of its `Use` that gives
one. `DTYPE` and `SHAPE` are the result's. PyTorch decomposes whatever the table lacks.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from isolayer.importers.operands import Use

Entry: TypeAlias = str | Callable[[Use], str]
TABLE: dict[str, Entry] = {}
_NAMESPACES = "aten", "isolayer", "transformers"
ELEMENTWISE: set[str] = set()
WANTS_CHANNELS_LAST: set[str] = set()


def translates(names: str, kind: set[str] | None = None) -> Callable[[Any], Any]:
    """A name is that of all of an operator's overloads, or of one, as in `max.dim`."""

    def register(entry: Entry) -> Entry:
        TABLE.update(dict.fromkeys(names.split(), entry))
        if kind is not None:
            kind.update(names.split())
        return entry

    return register


def name_in_table(operator: Any) -> str | None:
    if not hasattr(operator, "overloadpacket") or operator.namespace not in _NAMESPACES:
        return None
    whole = operator.__name__
    return next((name for name in (whole, whole.partition(".")[0]) if name in TABLE), None)


def scaled(op: Use, name: str) -> str:
    return name if op.alpha in (1, None) else f"alpha * {name}"
