import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from frameworks import each_framework, run
from installed import needs_a_framework

from isolayer.backends import lower
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.backends.runtime import array_files
from isolayer.cli import main
from isolayer.cli.spec_files import load_specs
from isolayer.spec import SpecError
from isolayer.spec.tracing.tracer import trace

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = [[1.0, 2.0], [-3.0, 0.5]]
DENSE = "from isolayer.layers import Dense, Sequential, TopK\n"


@pytest.fixture
def spec_file(tmp_path):
    return Path(shutil.copy(FIXTURES / "spec_v1.py", tmp_path / "models.py"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def build(*arguments):
    return main(["build", *map(str, arguments)])


@each_framework
def test_a_built_class_is_what_lower_runs(backend, spec_file):
    assert build(spec_file) == 0
    generated = spec_file.with_name(f"models_{backend}.py")
    [spec] = load_specs(spec_file).values()
    model = runpy.run_path(str(generated))["SmallNet"](seed=3)
    np.testing.assert_array_equal(run(model, X), run(lower(spec, backend, seed=3), X))
    in_memory = print_file({"SmallNet": trace(spec)}, find_backend(backend).dialect).source
    on_disk = generated.read_text().replace(', arrays.read("SmallNet")', "")
    assert on_disk.partition("\n\n\n")[2] == in_memory.partition("\n\n\n")[2]


@each_framework
def test_files_built_by_version_1_still_work(backend):
    model = runpy.run_path(str(FIXTURES / f"spec_v1_{backend}.py"))["SmallNet"]()
    [spec] = load_specs(FIXTURES / "spec_v1.py").values()
    assert array_files.format_version((FIXTURES / "spec_v1_arrays.safetensors").read_bytes()) == 1
    np.testing.assert_allclose(run(model, X), lower(spec, "numpy")(X), atol=1e-6)


def test_a_build_imports_no_framework_and_repeats_its_bytes(spec_file, tmp_path):
    script = (
        "import sys; missing = 'torch', 'jax', 'tensorflow', 'numba', 'triton';"
        "sys.modules.update(dict.fromkeys(missing));"
        "from isolayer.cli import main; sys.exit(main())"
    )
    subprocess.run(
        [sys.executable, "-c", script, "build", spec_file, "-o", tmp_path / "a"], check=True
    )
    build(spec_file, "-o", tmp_path / "b")
    assert len(contents(tmp_path / "a")) == 4
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_check_notices_stale_files_and_writes_nothing(spec_file):
    assert build(spec_file, "--check") == 1
    assert list(contents(spec_file.parent)) == ["models.py"]
    build(spec_file)
    assert build(spec_file, "--check") == 0
    spec_file.write_text(spec_file.read_text().replace("[1, 1, 0]", "[1, 1, 1]"))
    assert build(spec_file, "--check") == 1


def test_one_backend_from_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "sizes_of_mine.py").write_text("WIDTH = 2")
    text = f"{DENSE}from sizes_of_mine import WIDTH\n"
    text += "dense = Dense(WIDTH, 1)\nwide_net = Sequential([dense])\n"
    (tmp_path / "my model-2.py").write_text(text, "utf-8-sig", newline="\r\n")
    assert build(tmp_path / "my model-2.py", "--backend", "jax", "-o", tmp_path / "out") == 0
    assert list(contents(tmp_path / "out")) == ["my_model_2_jax.py"]
    classes = runpy.run_path(str(tmp_path / "out/my_model_2_jax.py"))
    assert classes["__all__"] == ["Dense", "WideNet"]
    assert classes["WideNet"]()(X).shape == (2, 1)


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (f"{DENSE}model = TopK(fraction=2)", [], "models.py:2: model = TopK(fraction=2)"),
        (f"{DENSE}model = Sequential([Dense(2, 3), Dense(4, 5)])", [], "Dense at layers.1"),
        (f"{DENSE}model = Dense(2)", [], "missing a required argument: 'n_out'"),
        (f"{DENSE}model = Dense(2, 2)", ["--backend", "mlx"], "'mlx' is not a backend"),
        (f"{DENSE}a_b = Dense(1, 1)\naB = Dense(1, 1)", [], "both become the class AB"),
        (DENSE, [], "holds no spec"),
        ("import missing_module", [], "models.py:1: import missing_module"),
        ("def broken(:", [], "SyntaxError"),
        ("\0", [], "null bytes"),
    ],
)
def test_bad_input_prints_no_traceback_and_changes_nothing(
    text, arguments, message, spec_file, capsys
):
    needs_a_framework()
    build(spec_file)
    spec_file.write_text(text)
    before = contents(spec_file.parent)
    assert build(spec_file, *arguments) == main(["check", str(spec_file), *arguments]) == 2
    printed = capsys.readouterr().err
    assert printed.count(message) == 2
    assert "Traceback" not in printed
    assert contents(spec_file.parent) == before


@pytest.mark.parametrize("name", ["models_tensorflow.py", "models_arrays.safetensors"])
def test_a_file_that_was_not_generated_is_never_overwritten(name, spec_file, capsys):
    spec_file.with_name(name).write_text("mine")
    before = contents(spec_file.parent)
    assert build(spec_file) == 2
    assert "did not generate" in capsys.readouterr().err
    assert contents(spec_file.parent) == before


def test_paths_that_cannot_be_used(spec_file, capsys):
    assert build(spec_file.with_name("missing.py")) == build(spec_file, "-o", spec_file) == 2
    assert capsys.readouterr().err.count("error: cannot") == 2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "cannot read the data file"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "not the one that was built"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b':"1"', b':"2"')),
            "newer format",
        ),
    ],
)
def test_a_data_file_that_does_not_match(damage, message, spec_file):
    build(spec_file)
    damage(spec_file.with_name("models_arrays.safetensors"))
    with pytest.raises(SpecError, match=message):
        runpy.run_path(str(spec_file.with_name("models_jax.py")))["SmallNet"]()
