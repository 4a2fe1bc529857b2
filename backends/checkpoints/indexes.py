"""The index of a sharded checkpoint, as transformers and huggingface_hub write it."""

import contextlib
import json
import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from isolayer.backends.checkpoints import files
from isolayer.backends.checkpoints.errors import CheckpointError, Problems
from isolayer.backends.checkpoints.files import Contents

# transformers puts a variant, such as fp16, before the last suffix.
_NAME = re.compile(r"[^.].*\.safetensors\.index(\.\w+)?\.json")
_DISAGREES = "(download or save the whole checkpoint again)"


class Index(NamedTuple):
    shard_of: Mapping[str, str]  # by the name of the array
    record: Any  # None unless `save` wrote it

    @property
    def shards(self) -> list[str]:
        return sorted({*self.shard_of.values()})


def in_folder(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))


def encode(shard_of: Mapping[str, str], total_size: int, record: Mapping[str, Any]) -> bytes:
    index = {"metadata": {"total_size": total_size, files.KEY: record}, "weight_map": shard_of}
    return f"{json.dumps(index, indent=2, sort_keys=True)}\n".encode()


def read(path: Path) -> Index:
    with files.reading(path) as file:
        content = file.read()
    try:
        index = json.loads(content)
    except (ValueError, RecursionError) as error:
        if content.startswith(files.LFS_POINTER):
            raise CheckpointError("it is a Git LFS pointer. Run `git lfs pull`.") from None
        raise CheckpointError(f"it is not JSON ({error}). Copy or download it again.") from None
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(shard_of, dict) and all(type(x) is str for x in shard_of.values())):
        raise CheckpointError(
            'it is no index, which has a "weight_map" from the names of arrays to those of files. '
            "Give the folder, or the file that ends in .safetensors.index.json."
        )
    for shard in dict.fromkeys(shard_of.values()):
        # By the name alone, since the hub's cache links each file to a blob in another folder.
        # Windows's rules know both separators, and drives.
        name = PureWindowsPath(shard)
        if name.anchor or ".." in name.parts:
            raise CheckpointError(
                f"it names {shard!r}, which is outside its folder. Put the shards beside the "
                "index, and list them by their names alone."
            )
    metadata = index.get("metadata")
    return Index(shard_of, metadata.get(files.KEY) if isinstance(metadata, dict) else None)


def contents(path: Path, stack: contextlib.ExitStack) -> Contents:
    """Opens every shard, and checks that each holds just what the index says."""
    index, problems = read(path), Problems()
    own = files.with_record({}, None if index.record is None else json.dumps(index.record))
    shards: dict[str, Contents] = {}
    for shard in index.shards:
        try:
            shards[shard] = files.contents(path.parent / shard, stack)
        except CheckpointError as error:
            problems.add("Shards that cannot be read", f"{shard}: {error}")
    for name, shard in index.shard_of.items():
        if shard in shards and name not in shards[shard].entries:
            problems.add(f"In the index, but not in its shard {_DISAGREES}", f"{name}, in {shard}")
    for shard, held in shards.items():
        for name in held.entries:
            if index.shard_of.get(name) != shard:
                heading = f"In a shard, but not listed for it in the index {_DISAGREES}"
                problems.add(heading, f"{name}, in {shard}")
    problems.raise_any("its shards are not as it lists them.")
    entries = {name: shards[shard].entries[name] for name, shard in index.shard_of.items()}
    # Another tool may have made an index for a file that `save` wrote.
    saved = next((each for each in [own, *shards.values()] if each.added is not None), own)
    return Contents(entries, saved.streams, saved.added)
