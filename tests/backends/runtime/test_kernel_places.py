"""A user's kernel in a notebook, a pickle and a built file."""

import copy
import linecache
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from frameworks import INSTALLED, each_framework, run
from installed import needs

from isolayer import lower, ops
from isolayer.backends.runtime.dispatch import KernelWarning
from isolayer.cli import main
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError

MEANING = """
import triton, triton.language as tl
from isolayer import layers, ops
from isolayer.kernels import Launch

@ops.kernel
def double(x):
    return 2 * x

@double.triton
def launch(x, out):
    return Launch(forward, x.size)

@double.cpu
def on_cpu(x, out):
    print("on the CPU")
    out[...] = x + x

model = layers.Sequential([double])
"""
TRITON = """
@triton.jit
def forward(x, out):
    at = tl.program_id(0).to(tl.int64)
    tl.store(out + at, 2 * tl.load(x + at))
"""


@pytest.fixture
def notebook(monkeypatch):
    """Runs cells as IPython does: in a `__main__` with no file, and with their text in a cache."""
    monkeypatch.setitem(sys.modules, "__main__", module := types.ModuleType("__main__"))

    def run_cell(text):
        name = f"<cell {id(module)} {hash(text)}>"
        linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
        exec(compile(text, name, "exec"), vars(module))
        return module

    run_cell(MEANING)
    run_cell(TRITON)
    return run_cell


def python(script, folder):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@each_framework
def test_a_cell_that_runs_again_counts_at_the_next_lower(backend, notebook):
    spec = notebook("").model
    first = lower(spec, backend, kernels="interpret")
    assert run(first, [1.0]).tolist() == [2]
    assert type(lower(spec, backend)) is type(first) is type(copy.deepcopy(first))
    notebook(TRITON.replace("2 *", "3 *"))
    assert run(lower(spec, backend, kernels="interpret"), [1.0]).tolist() == [3]


@pytest.mark.parametrize(
    "backend", ["torch", *(pytest.param(x, marks=pytest.mark.slow) for x in ("jax", "tensorflow"))]
)
@pytest.mark.promises
def test_a_pickle_takes_a_notebooks_kernel_along(backend, notebook, tmp_path):
    models = [lower(notebook("").model, backend, kernels=mode) for mode in ("interpret", "require")]
    (tmp_path / "models.pickle").write_bytes(pickle.dumps(models))
    script = "for model in __import__('pickle').load(open('models.pickle', 'rb')):\n"
    script += "    print(float(model([4.0])[0]))"
    lines = python(script, tmp_path).stdout.splitlines()
    assert (lines[0], *lines[-2:]) == ("8.0", "on the CPU", "8.0")


def test_a_pickle_whose_kernel_is_lost_opens_and_warns():
    """It names a module that is gone."""
    needs("torch")
    model = pickle.loads((Path(__file__).parents[2] / "fixtures/own_kernel_v1.pickle").read_bytes())
    with pytest.warns(KernelWarning, match="double kernel.*gone_kernels:double cannot be imported"):
        assert model([1.0, 2.0]).tolist() == [2, 4]


def test_the_workers_of_check_get_a_notebooks_kernel(notebook, checked):
    report = checked(notebook("").model, INSTALLED[:1], checks=["kernels"], examples=1)
    assert (report.ok, report.results[0].judged > 2) == (True, True), report


@pytest.mark.parametrize("package", ["", pytest.param("my_package", marks=pytest.mark.slow)])
def test_a_built_file_finds_the_kernel_from_another_folder(package, tmp_path):
    needs("torch")
    (folder := tmp_path / "source" / package).mkdir(parents=True)
    (folder / "specs.py").write_text(MEANING + TRITON)
    if package:
        (folder / "__init__.py").touch()
    assert main(["build", str(folder / "specs.py"), "-o", str(tmp_path / "built")]) == 0
    assert str(tmp_path) not in (tmp_path / "built/specs_torch.py").read_text()
    script = "from specs_torch import Model; print(Model(kernels='require')([4.0]).item())"
    assert python(script, tmp_path / "built").stdout.endswith("on the CPU\n8.0\n")


def test_build_says_if_a_kernel_has_no_name_to_import(tmp_path, capsys):
    text = "from isolayer import *\nmodel = layers.Sequential([ops.kernel(lambda x: 2 * x)])"
    (tmp_path / "specs.py").write_text(text)
    assert main(["build", str(tmp_path / "specs.py")]) == 2
    assert "Give it a name at the top level" in capsys.readouterr().err
    assert main(["build", str(tmp_path / "specs.py"), "--standalone"]) == 0


def test_parts_in_a_module_of_their_own(tmp_path, monkeypatch, routes):
    (tmp_path / "own_parts.py").write_text(
        "from isolayer.kernels import Kernel\nkernel = Kernel('negate')\n"
        "@kernel.cpu\ndef run(x, out):\n    out[...] = -x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    negate = ops.kernel(parts="own_parts:kernel")(lambda x: -x)
    np.testing.assert_array_equal(lower(as_layer(negate, "n"), "torch")([1.0]), [-1])
    assert routes == ["cpu"]
    with pytest.raises(SpecError, match="Attach this one there"):
        negate.cpu(print)
