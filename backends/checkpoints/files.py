"""The file: safetensors, with the format version and the random streams in its metadata."""

import contextlib
import json
import math
import os
import stat
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from isolayer.backends.checkpoints import drafts
from isolayer.backends.checkpoints.errors import CheckpointError
from isolayer.backends.runtime.storage import Part, Rows, row_runs
from isolayer.spec.ir.values import Array

FORMAT_VERSION = 1
# One key only: safetensors writes its metadata in no fixed order.
KEY = "isolayer_checkpoint"
LFS_POINTER = b"version https://git-lfs"
NO_UNPICKLING = (
    "Unpickling can run code, so load never does it. If you trust the file, pass a dict: "
    "load(model, torch.load(path, weights_only=True)), or np.load(path) for an .npz."
)
_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{kind}{8 * n}": np.dtype(f"<{kind.lower()}{n}") for kind in "IU" for n in (1, 2, 4, 8)},
}


@dataclass(frozen=True)
class Stored:
    """An array in an open file. safetensors would map the file, and mapped pages stay in memory."""

    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def append(cls, array: Array, file: IO[bytes]) -> "Stored":
        offset = file.seek(0, os.SEEK_END)
        for rows in row_runs(array.shape):
            file.write(array[rows].tobytes())
        return cls(file, offset, array.shape, array.dtype)

    def __getitem__(self, rows: Rows) -> Array:
        shape, skipped = self.shape, 0
        if isinstance(rows, slice):
            shape, skipped = (rows.stop - rows.start, *shape[1:]), rows.start * math.prod(shape[1:])
        data = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        self.file.seek(self.offset + skipped * self.dtype.itemsize)
        if self.file.readinto(data) != data.size:  # type: ignore[attr-defined]
            raise OSError("the file was truncated while it was being read")
        return (data != 0 if self.dtype == bool else data.view(self.dtype)).reshape(shape)


@dataclass(frozen=True)
class Transposed:
    """A stored matrix, to be read a few of its rows at a time and written as columns."""

    stored: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored.dtype

    def blocks(self) -> Iterator[tuple[Part, Array]]:
        for rows in row_runs(self.stored.shape):
            yield (slice(None), rows), self.stored[rows].T


@dataclass(frozen=True)
class Unreadable:
    """An entry whose dtype no field has. It is an error only if it is used."""

    dtype: str


@dataclass(frozen=True)
class Contents:
    entries: Mapping[Any, Any]
    streams: Mapping[str, Any]  # by the path of the layer
    added: Collection[str] | None = None  # the entries that no spec declared, if `save` wrote it


def as_path(path: object, fix: str) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"{type(path).__name__} is not a path. {fix}")
    return Path(path)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def record_of(streams: Mapping[str, list[int]], added: Collection[str]) -> dict[str, Any]:
    return {"version": FORMAT_VERSION, "streams": streams} | ({"added": added} if added else {})


def write_durably(draft: Path, write: Callable[[Path], object], like: Path) -> None:
    """Leaves the file on the disk, with the permissions of the one that it is to replace."""
    draft.touch()
    # safetensors may make its file private, so note what the umask or the old file allows.
    mode = stat.S_IMODE((like if like.exists() else draft).stat().st_mode)
    write(draft)
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    with contextlib.suppress(OSError):  # some file systems have no permissions
        draft.chmod(mode)


def write_arrays(
    draft: Path, arrays: Mapping[str, Array], metadata: dict[str, str], like: Path
) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_durably(draft, lambda path: safetensors.numpy.save_file(dense, path, metadata), like)


def write(path: Path, arrays: Mapping[str, Array], record: Mapping[str, Any]) -> None:
    """Writes a draft beside the file, and renames it once it is whole and on the disk."""
    metadata = {KEY: json.dumps(record, sort_keys=True)}
    try:
        target = Path(os.path.realpath(path))  # a link keeps pointing at the checkpoint
        if not target.parent.is_dir():
            raise CheckpointError(
                f"cannot save {path}: the folder {target.parent} does not exist. Create it first."
            )
        if target.exists() and not target.is_file():
            raise CheckpointError(
                f"cannot save {path}: it is a folder or a device. Give the name of a file, or "
                "max_shard_size= to fill a folder with shards."
            )
        drafts.replace_whole(target, lambda draft: write_arrays(draft, arrays, metadata, target))
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"cannot save {path}: {reason(error)}. Any earlier file there is unchanged."
        ) from error


def reading(path: Path) -> IO[bytes]:
    """Here and below, the caller adds the file's name to an error."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise CheckpointError("it is not a file. Give the path of a .safetensors file.")
        return path.open("rb")
    except FileNotFoundError as error:
        if path.is_symlink():
            raise CheckpointError(
                f"it is a link to {path.readlink()}, which is missing. Download it again, or copy "
                "the folder with the files that its links point to (cp -L)."
            ) from None
        raise CheckpointError(f"{reason(error)}. Check the path, or download it.") from None
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{reason(error)}.") from None


def contents(path: Path, stack: contextlib.ExitStack) -> Contents:
    try:
        return _contents(path, stack.enter_context(reading(path)))
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{reason(error)}.") from None


def _contents(path: Path, file: IO[bytes]) -> Contents:
    try:
        with safetensors.safe_open(path, "numpy"):  # checks the header against the file's size
            pass
    except safetensors.SafetensorError as error:
        raise CheckpointError(_diagnosis(file.read(40), error)) from None
    length = int.from_bytes(file.read(8), "little")
    header = json.loads(file.read(length))
    record = (header.pop("__metadata__", None) or {}).get(KEY)
    entries = {
        name: Stored(file, 8 + length + entry["data_offsets"][0], tuple(entry["shape"]), dtype)
        if (dtype := _DTYPES.get(entry["dtype"])) is not None
        else Unreadable(entry["dtype"])
        for name, entry in header.items()
    }
    return with_record(entries, record)


def _diagnosis(start: bytes, error: Exception) -> str:
    is_pickle = start[:1] == b"\x80" and start[1:2] in b"\2\3\4\5" and start[8:9] != b"{"
    if start.startswith(b"PK\3\4") or is_pickle:
        return (
            "it is a pickle or a zip archive, as .pt and .bin files are, and not safetensors. "
            + NO_UNPICKLING
        )
    if start.startswith(LFS_POINTER):
        return "it is a Git LFS pointer, not safetensors. Run `git lfs pull`."
    if len(start) <= 8 or start[7:9] == b"\0{":
        return f"it is truncated or damaged ({error}). Save, copy or download it again."
    return f"it is not a safetensors file ({error}). Read it yourself, and pass a dict of arrays."


def with_record(entries: Mapping[str, Any], text: str | None) -> Contents:
    if text is None:  # published weights
        return Contents(entries, {})
    try:
        record = json.loads(text)
        version = record["version"]
        if type(version) is int and version > FORMAT_VERSION:
            raise CheckpointError(
                f"it has the newer format {version}, and this isolayer reads up to "
                f"{FORMAT_VERSION}. Upgrade isolayer."
            )
        if type(version) is int and version >= 1 and isinstance(record["streams"], dict):
            return Contents(entries, record["streams"], frozenset(record.get("added", ())))
    except (ValueError, KeyError, TypeError):
        pass
    raise CheckpointError(f"its metadata entry {KEY!r} is damaged. Save it again.")
