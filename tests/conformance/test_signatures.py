"""`check` on methods with nests, floats, flags, kinds of int and masks that broadcast."""

import numpy as np
import pytest
from installed import FRAMEWORKS, nn, torch
from signatures import Cache, Cell, Decoder

from isolayer.cli import main
from isolayer.conformance import Case, check
from isolayer.conformance.cases.generator import draw_cases
from isolayer.conformance.cases.shrinker import shrink
from isolayer.conformance.cases.traced_spec import TracedSpec
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import MultiHeadAttention
from isolayer.spec import SpecError

X = np.ones((2, 3), np.float32)


def drawn(spec, examples=25):
    return [case.arguments for case in draw_cases(TracedSpec(spec), examples, {})]


def test_every_form_is_drawn():
    cases = drawn(Decoder(depth=1))
    assert {(x["past.0.key"] is None, x["squash"]) for x in cases} == {*np.ndindex(2, 2)}
    assert {type(x["temperature"]) for x in cases} == {float, np.ndarray}
    assert len({float(x["temperature"]) for x in cases}) > 3
    assert {x["batch.pixels"].dtype.name for x in cases} == {"uint8"}
    assert max(x["batch.pixels"].max(initial=0) for x in cases) == 255


def test_plain_ints_come_in_several_kinds():
    kinds = {x["a"].dtype.name for x in drawn(as_layer(lambda i: i * 0.5, "int[n]"))}
    assert kinds >= {"int64", "int32", "uint8"}


def test_masks_are_drawn_in_each_way_that_they_broadcast():
    cases = [x for x in drawn(MultiHeadAttention(4, heads=2)) if x["mask"] is not None]
    assert {x["mask"].ndim - x["x"].ndim for x in cases} >= {-1, 0, 1}
    assert any(x["mask"].shape[-3:-1] == (1, 1) and x["x"].shape[-2] > 1 for x in cases)


def test_a_given_case_may_hold_nests_or_paths():
    traced = TracedSpec(Decoder(depth=1))
    whole = traced.checked(Case({"batch": {"x": X, "pixels": [1, 2]}, "past": [Cache(X, X)]}))
    assert str(whole) == (
        "forward(batch.x=float32[2, 3], batch.pixels=int64[2], past.0.key=float32[2, 3], "
        "past.0.value=float32[2, 3], temperature=2.0, squash=True)"
    )
    assert str(traced.checked(whole)) == str(whole)
    with pytest.raises(SpecError, match=r"either batch, or each of batch\.x, batch\.pixels"):
        traced.checked(Case({"batch.x": X}))


def test_nests_flags_and_masks_shrink():
    traced = TracedSpec(Cell())
    case = traced.checked(Case({"x": X, "state": (X, X), "squash": True}))
    small = shrink(traced, case, lambda case: True, ()).arguments
    assert (small["state.1"].shape, small["squash"]) == ((1, 3), False)

    traced = TracedSpec(MultiHeadAttention(4, heads=2))
    case = Case({"x": np.ones((3, 5, 4)), "mask": np.ones((3, 1, 1, 5), bool)})
    small = shrink(traced, traced.checked(case), lambda case: True, ())
    assert small.arguments["x"].size == 4
    traced.checked(small)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*FRAMEWORKS, "nnx", "keras"])
def test_every_check_passes(backend):
    report = check(Decoder(), [backend])
    assert report.ok, report


@pytest.mark.promises
def test_values_and_gradients_agree():
    assert check(Decoder(depth=1), ["torch"], checks=["values", "gradients"], examples=8).ok


def port(ignores_temperature=False, is_flat=False):
    class Port(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.ParameterDict({"weight": torch.zeros(3, 3), "bias": torch.zeros(3)})

        def forward(self, x, state=None, temperature=1.0, squash=False):
            h, c = state or (x, x)
            y = ((x + h) @ self.mix["weight"] + self.mix["bias"]) / temperature
            y = y.tanh() if squash else y
            kept = y * c * (temperature if ignores_temperature else 1)
            return (y, kept, c + 1) if is_flat else (y, [kept, c + 1])

    return Port()


@pytest.mark.slow
def test_ports(capsys):
    def checked(**faults):
        against = {"torch": lambda: port(**faults)}
        return check(Cell(), ["torch"], against=against, checks=["values", "gradients"], examples=8)

    assert checked().ok
    assert "not (tensor, (tensor, tensor))" in str(checked(is_flat=True).failures[0])
    report = checked(ignores_temperature=True)
    failure = report.failures[0]
    assert "temperature=" in report.to_json()
    assert "output 1.0 " in str(failure)
    with pytest.raises(SystemExit, match="1"):
        exec(failure.script, {})
    assert "temperature" in capsys.readouterr().out


@pytest.mark.slow
def test_the_commands(tmp_path, capsys):
    (file := tmp_path / "decoder.py").write_text("import signatures\nmodel = signatures.Decoder()")
    assert main(["show", str(file)]) == 0
    assert main(["bench", str(file), "--size", "batch=8"]) == 0
    assert "batch.pixels=uint8[8], temperature=float[], squash=True" in capsys.readouterr().out
