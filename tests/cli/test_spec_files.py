"""Spec files as people write them."""

import runpy
import sys
import unicodedata

import numpy as np
import pytest
from frameworks import FRAMEWORKS, run

from isolayer.backends import lower
from isolayer.cli import main
from isolayer.spec import SpecError

IMPORTS = "from isolayer.layers import Dense\nfrom isolayer.spec import *\n"
SCALING = f"""from __future__ import annotations
{IMPORTS}
class Base(Layer):
    n: int = static()
    größe: Trainable = trainable("n", default=init.constant(2))

    @shaped("... n")
    def forward(self, x: Tensor) -> Tensor:
        return x * self.größe

class Échelle(Base):
    位移: float = static(default=1.0)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.位移

modèle = Échelle(2)
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def built(file, name, *options):
    assert main(["build", str(file), *options]) == 0
    [code] = file.parent.glob("*_torch.py")
    return runpy.run_path(str(code))[name]()


@pytest.mark.parametrize("options", [[], ["--standalone"]])
def test_inheritance_postponed_annotations_and_names_in_any_script(options, tmp_path):
    file = tmp_path / unicodedata.normalize("NFD", "mes modèles.py")
    file.write_text(SCALING, "utf-8-sig", newline="\r\n")
    assert run(built(file, "Modèle", *options), [1, 2]).tolist() == [3, 5]
    assert (tmp_path / "mes_modèles_torch.py").exists()
    assert main(["build", str(file), "--check", *options]) == 0


@pytest.mark.parametrize(
    "line",
    ["from .sizes import N", "from . import sizes; N = sizes.N", "from {}.nets.sizes import N"],
)
def test_imports_from_its_own_package(line, tmp_path):
    folder = tmp_path / (package := f"project_{len(line)}") / "nets"
    folder.mkdir(parents=True)
    for each in (folder, folder.parent):
        (each / "__init__.py").touch()
    (folder / "sizes.py").write_text("N = 3")
    (folder / "specs.py").write_text(f"{IMPORTS}{line.format(package)}\nmodel = Dense(N, 1)")
    assert built(folder / "specs.py", "Model").n_in == 3


def test_several_files_at_once_as_a_hook_passes_them(tmp_path, capsys):
    files = [tmp_path / name for name in ("a.py", "b-c.py", "b_c.py")]
    for file in files:
        file.write_text(f"{IMPORTS}model = Dense(1, 1)")
    assert main(["build", *map(str, files)]) == 2
    assert "two files would both write" in capsys.readouterr().err
    for options, code in ((["--check"], 1), ([], 0), (["--check"], 0)):
        assert main(["build", *map(str, files[:2]), *options]) == code


@pytest.mark.parametrize("neighbour", ["widths", "settings/widths"])
def test_each_file_imports_its_own_neighbours(neighbour, tmp_path):
    files = {n: tmp_path / str(n) / "specs.py" for n in (3, 5)}
    for n, file in files.items():
        (own := file.parent / f"{neighbour}.py").parent.mkdir(parents=True)
        own.write_text(f"N = {n}")
        file.write_text(f"{IMPORTS}from {neighbour.replace('/', '.')} import N\nm = Dense(N, 1)")
    assert main(["build", *map(str, files.values()), "--backend", "torch"]) == 0
    for n, file in files.items():
        assert runpy.run_path(str(file.with_name("specs_torch.py")))["M"].n_in == n


@pytest.mark.promises
def test_a_layer_from_a_notebooks_cell(checked, tmp_path, capsys):
    exec(compile(SCALING, "<cell 3>", "exec"), cell := {"__name__": "__main__"})
    assert run(lower(cell["modèle"], "jax"), [1, 2]).tolist() == [3, 5]
    assert checked(cell["modèle"], ["torch"], checks=["values"], examples=3).ok
    assert main(["build", str(tmp_path / "work.ipynb")]) == 2
    assert "is a notebook" in capsys.readouterr().err


@pytest.mark.parametrize("backend", [*FRAMEWORKS, "nnx", "keras"])
@pytest.mark.parametrize("tag", ["static(default=2.0)", 'trainable("", default=2.0)'])
@pytest.mark.parametrize("name", ["training", "name", "type", "apply", "dtype", "setup"])
def test_a_name_that_a_framework_reserves_works_or_is_refused_by_name(name, tag, backend):
    source = f"""{IMPORTS}
class Reserved(Layer):
    {name}: float = {tag}
    def forward(self, x):
        return x * self.{name}
"""
    try:
        exec(source, scope := {"__name__": "__main__"})
        model = lower(scope["Reserved"](), backend)
    except SpecError as error:
        assert f"{name}' cannot be" in str(error) or f"`{name}` is" in str(error)
    else:
        y = model(np.ones(1, np.float32))
        assert float(y[0].detach() if backend == "torch" else y[0]) == 2
