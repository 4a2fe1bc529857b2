"""What a path given to `load` stands for: a file, an index of shards, or a folder with either."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from isolayer.backends.checkpoints import files, indexes
from isolayer.backends.checkpoints.errors import CheckpointError
from isolayer.backends.checkpoints.files import Contents

_SHARD = re.compile(r"-\d+-of-\d+\b")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Contents]:
    """The files stay open, so a save that replaces them meanwhile does not disturb the load."""
    with contextlib.ExitStack() as stack:
        with _naming(path):
            file = _only_checkpoint(path) if path.is_dir() else path
        with _naming(file):
            contents = (indexes if file.suffix == ".json" else files).contents(file, stack)
        yield contents


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OSError) as error:
        raise CheckpointError(f"cannot load {path}: {files.reason(error)}") from None


def _only_checkpoint(folder: Path) -> Path:
    found = indexes.in_folder(folder)
    # Not hidden ones: macOS leaves a "._" file beside each that it copies.
    others = {path.name for path in folder.iterdir() if path.name[0] != "."}
    unlisted = {name for name in others if name.endswith(".safetensors")}
    for index in found:
        try:
            unlisted -= {*indexes.read(index).shards}
        except CheckpointError:
            return index  # whose error says more than a list of its shards would
    strays = sorted(filter(_SHARD.search, unlisted))
    if strays and not found:
        raise CheckpointError(
            f"it has shards, such as {strays[0]}, but no index. Copy or download the file that "
            "ends in .safetensors.index.json too."
        )
    found += [folder / name for name in sorted(unlisted.difference(strays))]
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise CheckpointError(f"it holds several checkpoints: {names}. Give the path of one.")
    if not found:
        raise CheckpointError(f"it holds no safetensors file and no index. {_advice(folder)}")
    return found[0]


def _advice(folder: Path) -> str:
    inside = [*folder.glob("[!.]*/*.safetensors"), *folder.glob("snapshots/*/*.safetensors")]
    if inside:
        return f"Give a folder that does, such as {max(inside).parent}."
    if pickles := sorted(path.name for path in folder.iterdir() if path.suffix in _PICKLES):
        return f"{pickles[0]} may be a pickle. {files.NO_UNPICKLING}"
    return "Check the path, and that the weights were downloaded."
