"""`isolayer build`: prints every file first, so that a failed build changes nothing."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from isolayer.backends.codegen.files import HEADER, print_file
from isolayer.backends.codegen.hierarchy import Arrays
from isolayer.backends.registry import find_generated_backend, generated_backends
from isolayer.backends.runtime import array_files
from isolayer.backends.runtime.setup import compute_name
from isolayer.cli.drafts import all_or_none
from isolayer.cli.spec_files import load_specs, module_stem, own_imports
from isolayer.spec import SpecError
from isolayer.spec.passes.lost_gradients import warnings_of
from isolayer.spec.tracing.tracer import trace


@own_imports()
def generate(
    file: Path,
    folder: Path,
    names: Sequence[str] | None,
    standalone: bool = False,
    compute: str | None = None,
) -> dict[Path, bytes]:
    backends = [*map(find_generated_backend, names)] if names else generated_backends()
    programs = {
        name: trace(spec, not standalone, twins_once=True, compute=compute_name(compute))
        for name, spec in load_specs(file).items()
    }
    for name, program in programs.items():
        for message in warnings_of(program):
            print(f"warning: in {name}, {message}", file=sys.stderr)
    stem = module_stem(file)
    data_path = folder / f"{stem}_arrays.safetensors"
    code: dict[Path, bytes] = {}
    data: dict[Path, bytes] = {}

    def data_file(arrays: Arrays) -> tuple[str, str]:
        if not data:  # every backend has the same arrays
            data[data_path] = array_files.encode(arrays)
        return data_path.name, array_files.digest(data[data_path])

    for backend in backends:
        generated = print_file(
            programs,
            backend.dialect,
            origin=file.name,
            data_file=data_file,
            standalone=standalone,
            folder=folder,
        )
        code[folder / f"{stem}_{backend.name}.py"] = generated.source.encode()
    return code | data


def is_current(path: Path, content: bytes) -> bool:
    try:
        found = path.read_bytes()
    except OSError:
        return False
    # Git on Windows may have changed the line endings.
    return content == (found.replace(b"\r\n", b"\n") if path.suffix == ".py" else found)


def _is_generated(path: Path) -> bool:
    content = path.read_bytes()
    return content.startswith(HEADER.encode()) or array_files.format_version(content) is not None


def write_all(files: Mapping[Path, bytes]) -> None:
    with all_or_none(files) as drafts:
        for path in files:
            if path.exists() and not _is_generated(path):
                raise SpecError(
                    f"{path} exists, and isolayer did not generate it. "
                    "Move it away, or choose another folder with -o."
                )
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(files[path])
