import json
import re
import sys
from pathlib import Path

import pytest
from installed import needs, needs_a_framework

from isolayer.cli import main

SPEC = """
from isolayer.spec import Layer, Trainable, shaped, trainable

class Mine(Layer):
    {name}: Trainable = trainable("", default=2.0)

    @shaped("n")
    def forward(self, x):
        return x * self.{name} + {extra}

mine = Mine()
"""


@pytest.mark.parametrize(
    ("name", "extra", "code", "printed"),
    [
        ("scale", "0", 0, "Every backend agrees"),
        ("scale", "isinstance(x.shape[0], int)", 1, "values on jax: the output at [0] is"),
        ("bind", "0", 2, "jax could not run: Mine: 'bind' cannot be a field"),
    ],
)
def test_exit_codes(name, extra, code, printed, tmp_path, capsys):
    (tmp_path / "models.py").write_text(SPEC.format(name=name, extra=extra))
    flags = ["--backend", "jax", "--examples", "2", "--check", "values,roles"]
    assert main(["check", str(tmp_path / "models.py"), *flags]) == code
    out = capsys.readouterr().out
    assert printed in out
    assert "roles" in out


@pytest.mark.slow
def test_a_terminal_shows_the_time_left(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    (tmp_path / "models.py").write_text(SPEC.format(name="scale", extra=0))
    flags = ["--backend", "jax", "--check", "values", "--examples", "3"]
    assert main(["check", str(tmp_path / "models.py"), *flags]) == 0
    assert re.search(r"\d:\d\d:\d\d\S* left", capsys.readouterr().err)


PORT = """
import torch

class Mine(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Buffer(torch.ones(()))

    def forward(self, x):
        return x.abs() * self.scale
"""


@pytest.mark.promises
def test_a_port_with_a_domain_and_every_kind_of_report(tmp_path, monkeypatch):
    needs("torch")
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(SPEC.format(name="scale", extra=0) + "other = Mine()")
    Path("ports.py").write_text(PORT)
    flags = "--layer mine --against torch=ports.py:Mine --domain x=0: --check values --check roles"
    files = "--json out.json --html out.html --scripts again"
    assert main(f"check models.py {flags} {files}".split()) == 1
    [layer] = json.loads(Path("out.json").read_text())["layers"]
    assert [result["status"] for result in layer["results"]] == ["passed", "failed"]
    assert layer["failures"][0]["script"] == Path("again/Mine_1_roles_torch.py").read_text()
    assert "not among those that an optimiser gets" in Path("out.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("import nowhere", "", "ModuleNotFoundError"),
        ("x = 1", "", "holds no spec"),
        (None, "--against torch=models.py:mine", "Name it with --layer"),
        (None, "--layer mine --against torch=models.py", "torch=ports.py:make"),
        (None, "--layer mine --against torch=models.py:make", "has no 'make'"),
        (None, "--layer yours", "Use one of: Mine, Other"),
        (None, "--vary n=(", "n=1,7"),
        (None, "--vary n=1,relu", "'n' cannot vary"),
        (None, "--timeout 0", "seconds above 0"),
        (None, "--domain x=1", "x=0:1"),
        (None, "--layer mine --against jax=a.py:f --against jax=b.py:f", "names jax twice"),
        (None, "--scripts models.py", "Name a folder"),
        (None, "--html missing/out.html", "a folder that exists"),
    ],
)
def test_bad_input_exits_2(source, flags, message, tmp_path, monkeypatch, capsys):
    needs_a_framework()
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text(source or SPEC.format(name="scale", extra=0) + "other = Mine()")
    assert main(f"check models.py {flags}".split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("missing", "extra"), [(["torch", "jax", "tensorflow"], "torch"), (["hypothesis"], "check")]
)
def test_what_is_missing_gives_the_install_command(missing, extra, tmp_path, capsys, monkeypatch):
    needs_a_framework()
    (tmp_path / "models.py").write_text(SPEC.format(name="scale", extra=0))
    for package in missing:
        monkeypatch.setitem(sys.modules, package, None)
    assert main(["check", str(tmp_path / "models.py")]) == 2
    assert f"[{extra}]" in capsys.readouterr().err


def test_a_static_field_varies_in_the_specs_that_have_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models.py").write_text("from isolayer.layers import *\na, b = Dense(2, 2), Flatten()")
    flags = "--backend jax --check values --examples 1 --json out.json --vary activation=relu,None"
    assert main(f"check models.py {flags}".split()) == 0
    layers = json.loads(Path("out.json").read_text())["layers"]
    assert [layer["results"][0]["judged"] for layer in layers] == [2, 1]


def test_the_failure_of_one_varied_value_names_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = SPEC.format(name="scale", extra="self.shift * isinstance(x.shape[0], int)")
    source = source.replace("\n    @shaped", "    shift: int = static(default=0)\n\n    @shaped")
    Path("models.py").write_text(source.replace("shaped, ", "shaped, static, "))
    flags = "--backend jax --check values --examples 1 --json out.json --vary shift=0,5"
    assert main(f"check models.py {flags}".split()) == 1
    [failure] = json.loads(Path("out.json").read_text())["layers"][0]["failures"]
    assert failure["message"].endswith(", shift=5")
    assert failure["expected"]["values"][0] - failure["got"]["values"][0] == pytest.approx(5)
