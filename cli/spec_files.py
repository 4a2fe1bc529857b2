"""Runs a user's spec file, and finds its specs."""

import contextlib
import importlib
import re
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from isolayer.spec import Layer, SpecError
from isolayer.spec.errors import Line, failing_line, located


def module_stem(file: Path) -> str:
    """A name that Python can import, from a file's name."""
    # Python reads a name in an import as NFKC, and macOS may store a file's name as NFD.
    stem = re.sub(r"\W", "_", unicodedata.normalize("NFKC", file.stem))
    return stem if stem.isidentifier() else f"_{stem}"


def class_name(variable: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in variable.split("_"))


def load_specs(file: Path) -> dict[str, Layer]:
    """Each layer that has a public module-level name, under that name in CamelCase."""
    specs: dict[str, Layer] = {}
    variables: dict[str, str] = {}
    for variable, value in vars(run_file(file)).items():
        if isinstance(value, Layer) and not variable.startswith("_"):
            name = class_name(variable)
            if name in specs:
                raise SpecError(
                    f"{variables[name]} and {variable} would both become the class {name}. "
                    "Rename one."
                )
            specs[name], variables[name] = value, variable
    if not specs:
        raise SpecError(
            f"{file} holds no spec. Assign one to a module-level name, "
            "as in `model = Dense(4, 2)`: a class alone has no sizes."
        )
    return specs


def chosen_specs(specs: Mapping[str, Layer], names: Sequence[str] | None) -> Mapping[str, Layer]:
    for name in names or ():
        if class_name(name) not in specs:
            raise SpecError(f"the file has no spec {name!r}. Use one of: {', '.join(specs)}.")
    return {class_name(name): specs[class_name(name)] for name in names} if names else specs


def run_file(file: Path, role: str = "spec") -> ModuleType:
    if file.suffix == ".ipynb":
        raise SpecError(
            f"{file} is a notebook. Call lower or check inside it, or copy its specs to a .py file."
        )
    try:
        source = file.read_bytes()
    except OSError as error:
        raise SpecError(f"cannot read {file}: {error.strerror}. Give a Python file.") from None
    folder = root = file.absolute().parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    package = ".".join(folder.relative_to(root).parts)
    # Its own name might be that of a module that is in use, such as `random`.
    module = ModuleType(f"isolayer_{role}_{module_stem(file)}")
    module.__file__, module.__package__ = str(file.absolute()), package
    sys.modules[module.__name__] = module
    # For imports from its neighbours, from its own package, and from the project around it.
    sys.path += [str(path) for path in dict.fromkeys([folder, root, Path.cwd()])]
    importlib.invalidate_caches()
    try:
        exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
    except SyntaxError as error:
        line = Line(error.filename or module.__file__, error.lineno or 1)
        raise located(str(file), f"SyntaxError: {error.msg}", ("at", line)) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, SpecError) and error.located:
            raise
        problem = error if isinstance(error, SpecError) else f"{type(error).__name__}: {error}"
        raise located(str(file), problem, ("at", failing_line(error))) from None
    return module


@contextlib.contextmanager
def own_imports() -> Iterator[None]:
    """Then forgets a file's neighbours, since the next file may have others of the same names."""
    path, known = [*sys.path], {*sys.modules}
    try:
        yield
    finally:
        folders = {*map(Path, sys.path)} - {*map(Path, path)}
        new = sys.modules.keys() - known
        local = {name for name in new if "." not in name and folders & _folders_of(name)}
        for name in new:
            if name.partition(".")[0] in local:
                del sys.modules[name]
        sys.path[:] = path


def _folders_of(name: str) -> set[Path]:
    """Where an import found a top-level module."""
    found = getattr(sys.modules[name], "__spec__", None)
    places = (found.submodule_search_locations or [found.origin]) if found else []
    return {Path(place).parent for place in places if place}
