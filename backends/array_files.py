"""The data file beside generated code: the arrays that its specs were given, in safetensors."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from isolayer.spec.errors import SpecError

FORMAT_VERSION = 1
# One key only: safetensors writes its metadata in no fixed order.
_KEY = "isolayer_arrays"


def encode(arrays: Mapping[str, Mapping[str, NDArray[Any]]]) -> bytes:
    """Stores each class's arrays under "Class/path"."""
    flat = {f"{name}/{path}": a for name, by_path in arrays.items() for path, a in by_path.items()}
    return safetensors.numpy.save(flat, {_KEY: str(FORMAT_VERSION)})


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def format_version(content: bytes) -> int | None:
    """None for anything but a file that `encode` wrote."""
    try:
        header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return int(header["__metadata__"][_KEY])
    except (ValueError, KeyError, TypeError):
        return None


class ArrayFile:
    def __init__(self, code_file: str, name: str, digest: str) -> None:
        self._code = Path(code_file).absolute()
        self._path = self._code.with_name(name)
        self._digest = digest

    def read(self, class_name: str) -> dict[str, NDArray[Any]]:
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
        prefix = f"{class_name}/"
        stored = safetensors.numpy.load(content)
        return {key.removeprefix(prefix): a for key, a in stored.items() if key.startswith(prefix)}
