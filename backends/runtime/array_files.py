"""The data file beside generated code: the arrays that its specs were given, in safetensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from isolayer.spec.errors import SpecError
from isolayer.spec.ir.values import Array

FORMAT_VERSION = 1
# One key only: safetensors writes its metadata in no fixed order.
_KEY = "isolayer_arrays"
_DTYPES = {"BOOL": "?", "I64": "<i8", "F16": "<f2", "BF16": "bfloat16", "F32": "<f4", "F64": "<f8"}


def encode(arrays: Mapping[str, Mapping[str, Array]]) -> bytes:
    """Stores each class's arrays under "Class/path"."""
    flat = {f"{name}/{path}": a for name, by_path in arrays.items() for path, a in by_path.items()}
    return safetensors.numpy.save(flat, {_KEY: str(FORMAT_VERSION)})


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _split(content: bytes) -> tuple[Any, memoryview]:
    """The header and the data. A standalone file has no safetensors to read them with."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), memoryview(content)[end:]


def format_version(content: bytes) -> int | None:
    """None for anything but a file that `encode` wrote."""
    try:
        return int(_split(content)[0]["__metadata__"][_KEY])
    except (ValueError, KeyError, TypeError):
        return None


class ArrayFile:
    def __init__(self, code_file: str, name: str, digest: str) -> None:
        self._code = Path(code_file).absolute()
        self._path = self._code.with_name(name)
        self._digest = digest

    def read(self, class_name: str) -> dict[str, Array]:
        fix = f"Keep it beside {self._code.name}, or run `isolayer build` again."
        try:
            content = self._path.read_bytes()
        except OSError as error:
            raise SpecError(
                f"cannot read the data file {self._path}: {error.strerror}. {fix}"
            ) from None
        if (format_version(content) or 0) > FORMAT_VERSION:
            raise SpecError(f"the data file {self._path} has a newer format. Upgrade isolayer.")
        if digest(content) != self._digest:
            raise SpecError(
                f"the data file {self._path} is not the one that was built with this code. {fix}"
            )
        (header, data), prefix = _split(content), f"{class_name}/"
        return {
            key.removeprefix(prefix): np.frombuffer(
                data[slice(*entry["data_offsets"])], _DTYPES[entry["dtype"]]
            ).reshape(entry["shape"])
            for key, entry in header.items()
            if key.startswith(prefix)
        }
