"""What a generated file loads: little, and nothing that only building a model needs."""

import subprocess
import sys
from pathlib import Path

import pytest
from frameworks import each_framework
from installed import needs

from isolayer.cli import main

ROOT = Path(__file__).parents[2]
MOST_MODULES = 56
BUILD_TIME = ("spec.tracing", "spec.passes", "spec.ops", "backends.codegen")
# One process loads them all, so the limit holds for them together.
SCRIPT = """
import importlib, sys
for name in sys.argv[1:]:
    file = importlib.import_module(name)
    assert file.__all__
    for model in file.__all__:
        repr(getattr(file, model)())
print(*(name for name in sys.modules if name.partition(".")[0] == "isolayer"))
"""


@each_framework
@pytest.mark.promises
def test_generated_files_load_few_modules_and_no_tracer_or_printer(backend, tmp_path, monkeypatch):
    readme = (ROOT / "README.md").read_text("utf-8")
    (tmp_path / "readme.py").write_text(readme.split("```python\n# models.py")[1].split("```")[0])
    assert main(["build", str(tmp_path / "readme.py"), "--backend", backend]) == 0
    assert "@iso.kernel(" in (tmp_path / f"readme_{backend}.py").read_text()
    files = [tmp_path / f"readme_{backend}.py", *ROOT.glob(f"tests/fixtures/**/*_{backend}.py")]
    assert len(files) >= 3

    start = f"import sys; sys.path += {[str(file.parent) for file in files]}"
    monkeypatch.setenv("JAX_ENABLE_X64", "1")  # one released model has a float64 field
    command = [sys.executable, "-B", "-c", start + SCRIPT, *(file.stem for file in files)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = sorted(name.removeprefix("isolayer.") for name in done.stdout.split())
    assert f"backends.{backend}.runtime" in loaded
    assert [name for name in loaded if name.startswith(BUILD_TIME)] == []
    assert len(loaded) <= MOST_MODULES, loaded


@pytest.mark.promises
def test_a_kernels_first_use_may_be_inside_torch_compile():
    """Its machinery is imported only then, and Dynamo must not trace that."""
    needs("torch", "numba")
    script = """
import sys, torch
from isolayer import layers, lower
model, x = lower(layers.TopK(k=2), "torch", kernels="require"), torch.arange(4.0)[None]
assert "isolayer.backends.runtime.first_use" not in sys.modules
assert torch.compile(model, fullgraph=True, backend="aot_eager")(x).tolist() == [[0, 0, 2, 3]]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
