"""Saves shards. Each is named for its bytes, so replacing the index replaces them all at once."""

import contextlib
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors

from isolayer.backends.checkpoints import drafts, files, indexes
from isolayer.backends.checkpoints.errors import CheckpointError
from isolayer.spec.ir.values import Array

_INDEX = "model.safetensors.index.json"
_UNSHARDED = "model.safetensors"
_OURS = re.compile(r"model-\d{5,}-of-\d{5,}-[0-9a-f]{12}\.safetensors")
_METADATA = {"format": "pt"}  # transformers 4 reads no shard with other metadata but not this


def write(
    folder: Path,
    sizes: Mapping[str, int],
    read: Callable[[str], Array],
    record: Mapping[str, Any],
    limit: float,
) -> None:
    """`read` gives an array by its name, so only one shard's are in memory at a time."""
    groups, index = _grouped(sizes, limit), folder / _INDEX

    def write_drafts(draft: Path) -> None:
        shard_of: dict[str, str] = {}
        for number, names in enumerate(groups, 1):
            file = draft / "shard"
            files.write_arrays(file, {name: read(name) for name in names}, _METADATA, like=index)
            shard = f"model-{number:05}-of-{len(groups):05}-{_digest(file)}.safetensors"
            file.rename(draft / shard)
            shard_of |= dict.fromkeys(names, shard)
        content = indexes.encode(shard_of, sum(sizes.values()), record)
        files.write_durably(draft / _INDEX, lambda path: path.write_bytes(content), like=index)
        _publish(draft, folder, {*shard_of.values()})

    try:
        _check(folder)
        with _made(folder):
            drafts.in_draft(index, write_drafts)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(
            f"cannot save {folder}: {files.reason(error)}. Any earlier checkpoint there is "
            "unchanged."
        ) from error


def _grouped(sizes: Mapping[str, int], limit: float) -> list[list[str]]:
    groups: list[list[str]] = []
    filled = 0
    for name, size in sizes.items():
        if not groups or filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size
    return groups


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _check(folder: Path) -> None:
    if not folder.is_dir() and (folder.exists() or folder.suffix in (".safetensors", ".json")):
        problem = "shards go in a folder. Give a folder's name, or leave out max_shard_size."
    elif not folder.parent.is_dir():
        problem = f"the folder {folder.parent} does not exist. Create it first."
    elif os.path.lexists(folder / _UNSHARDED):
        problem = (
            f"it holds {_UNSHARDED}, which other libraries would read in place of the shards. "
            "Remove that, or give another folder."
        )
    else:
        return
    raise CheckpointError(f"cannot save {folder}: {problem}")


@contextlib.contextmanager
def _made(folder: Path) -> Iterator[None]:
    is_new = not folder.exists()
    folder.mkdir(exist_ok=True)
    try:
        yield
    except BaseException:
        if is_new:
            with contextlib.suppress(OSError):  # another save is using it
                folder.rmdir()
        raise


def _publish(draft: Path, folder: Path, shards: set[str]) -> None:
    with _locked(folder) as is_alone:
        present, replaced = {path.name for path in folder.iterdir()}, set[str]()
        with contextlib.suppress(CheckpointError):  # there is none, or it is damaged
            replaced = {*indexes.read(folder / _INDEX).shards}
        if is_alone:  # so no living save has put these there
            replaced |= {*filter(_OURS.fullmatch, present)}
        try:
            for shard in shards:
                (draft / shard).replace(folder / shard)
            _sync(folder)
            (draft / _INDEX).replace(folder / _INDEX)
        except BaseException:
            _remove_unlisted(folder, shards - present)
            raise
        _sync(folder)
        _remove_unlisted(folder, replaced & present)


def _remove_unlisted(folder: Path, names: set[str]) -> None:
    """It stops at an index that it cannot read, which may list any of them."""
    with contextlib.suppress(CheckpointError, OSError):
        listed = {x for index in indexes.in_folder(folder) for x in indexes.read(index).shards}
        for name in names - listed:
            if name.endswith(".safetensors"):
                (folder / name).unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Waits for other saves. False where the system cannot lock a folder."""
    with contextlib.ExitStack() as stack:
        is_locked = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):
                fcntl.flock(stack.enter_context(_descriptor(folder)), fcntl.LOCK_EX)
                is_locked = True
        yield is_locked


def _sync(folder: Path) -> None:
    """So that the renames reach the disk in their order, where the system can promise that."""
    with contextlib.suppress(OSError), _descriptor(folder) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
