"""The wheel and the demo, as a user gets them."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from installed import FRAMEWORKS, OPTIONAL, needs

from isolayer.cli import main

ROOT = Path(__file__).parents[1]
PARTS = ["api", "spec", "layers", "kernels", "backends", "importers", "conformance", "cli"]


def test_the_wheel_is_pure_python_and_holds_every_module(tmp_path):
    for part in PARTS:
        shutil.copytree(ROOT / part, tmp_path / part, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "hatch_build.py"):
        shutil.copy(ROOT / name, tmp_path)
    sources = [path for path in tmp_path.glob("*/**/*") if path.is_file()]
    expected = {f"isolayer/{path.relative_to(tmp_path).as_posix()}" for path in sources}
    expected = {name.replace("/api/", "/") for name in expected}
    command = [sys.executable, "-P", "-m", "build", "--wheel", "--no-isolation", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    [wheel] = (tmp_path / "dist").glob("*-py3-none-any.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if "dist-info" not in name} == expected


@pytest.mark.promises
def test_the_demo_meets_its_own_targets(tmp_path):
    """It exits 1 unless it is accurate, agrees across backends, and leaves its masks alone."""
    needs(*FRAMEWORKS, "optax")
    assert main(["build", str(ROOT / "examples/models.py"), "-o", str(tmp_path)]) == 0
    script = shutil.copy(ROOT / "examples/train_digits.py", tmp_path)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_help_imports_nothing_heavy():
    script = "import sys; from isolayer.cli import main; print(*sys.modules); main(['--help'])"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    loaded, _, usage = done.stdout.partition("\n")
    assert not {"numpy", "rich", "isolayer.spec"} & {*loaded.split()}
    assert "build" in usage


@pytest.mark.promises
def test_every_test_is_collected_with_no_framework_installed(monkeypatch):
    monkeypatch.setenv("TEST_WITHOUT", " ".join(OPTIONAL))
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "--gpu=rehearsal"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
