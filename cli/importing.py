"""`isolayer import`: it verifies first, so that a failed import writes nothing."""

import dataclasses
from pathlib import Path

from safetensors.numpy import save as encoded

from isolayer.backends import save
from isolayer.cli.drafts import all_or_none
from isolayer.cli.spec_files import run_file
from isolayer.spec import SpecError


def import_module(place: str, output: Path, overwrites: bool, evaluation_only: bool) -> None:
    from isolayer.importers import Importer
    from isolayer.importers.examples import unpacked
    from isolayer.importers.problems import summary

    file, _, name = place.rpartition(":")
    if not (file and name.isidentifier()):
        raise SpecError(f"{place} is not FILE:NAME. Write, for example, model.py:make.")
    if output.suffix != ".py" or output.resolve() == Path(file).resolve():
        raise SpecError(f"-o {output} must be a Python file other than {file}.")
    weights, constants = (
        output.with_name(f"{output.stem}{x}.safetensors") for x in ("", "_constants")
    )
    for path in output, weights, constants:
        if path.exists() and not overwrites:
            raise SpecError(f"{path} exists. Choose another -o, or pass --force to overwrite it.")
    members = vars(run_file(Path(file), "original"))
    if not callable(members.get(name)):
        raise SpecError(
            f"{file} has no function {name!r}, which should give a module and its example."
        )
    own = {id(x): x for x in members.values() if isinstance(x, Importer)}
    if len(own) > 1:
        raise SpecError(f"{file} has {len(own)} Importers at its top level. Keep one there.")
    importer = next(iter(own.values()), Importer())
    if evaluation_only:
        importer = dataclasses.replace(importer, evaluation_only=True)
    try:
        made = members[name]()
    except Exception as error:
        raise SpecError(f"{name}() in {file} raised {summary(error)}") from error
    found = importer.run(*unpacked(made), as_written=True)
    contents = {output: found.draft.text(constants.name).encode()}
    if found.draft.constants:
        contents[constants] = encoded(found.draft.constants, {"isolayer_constants": "1"})
    with all_or_none([*contents, weights]) as drafts:
        output.parent.mkdir(parents=True, exist_ok=True)
        for path, content in contents.items():
            drafts[path].write_bytes(content)
        save(found.model, drafts[weights])
    print(found.report(), *(f"wrote {path}" for path in drafts), sep="\n")
