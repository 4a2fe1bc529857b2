import sys

import pytest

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
    assert (
        main(["check", str(tmp_path / "models.py"), "--backend", "jax", "--examples", "2"]) == code
    )
    out = capsys.readouterr().out
    assert printed in out
    assert all(check in out for check in ("values", "gradients", "roles", "placement", "sparsity"))


@pytest.mark.parametrize(
    ("missing", "extra"), [(["torch", "jax", "tensorflow"], "torch"), (["hypothesis"], "check")]
)
def test_what_is_missing_gives_the_install_command(missing, extra, tmp_path, capsys, monkeypatch):
    (tmp_path / "models.py").write_text(SPEC.format(name="scale", extra=0))
    for package in missing:
        monkeypatch.setitem(sys.modules, package, None)
    assert main(["check", str(tmp_path / "models.py")]) == 2
    assert f"[{extra}]" in capsys.readouterr().err
