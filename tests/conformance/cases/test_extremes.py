"""Ports that are wrong only at special values or at real sizes, each beside a right one."""

from math import inf, nan
from typing import Any, NamedTuple

import numpy as np
import pytest
from installed import nn, torch

from isolayer.conformance import Case
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import SpecError, ops

TABLE = np.sin(np.arange(3000.0))


class Pair(NamedTuple):
    function: Any
    shapes: tuple[str, ...]
    right: Any
    wrong: Any
    check: str = "values"
    is_large: bool = False


def table(like):
    return torch.tensor(TABLE, dtype=like.dtype, device=like.device)


def through_half(x):
    y = x.clone()
    if y.requires_grad:
        y.register_hook(lambda g: g.clamp(-65504, 65504))
    return y


def smooth(x):
    return ops.scan(lambda level, row: (ops.tanh(level + row),) * 2, x[:, 0] * 0, x, axis=1)[1]


def smoothed(x, reset=None):
    levels = [torch.zeros_like(x[:, 0])]
    for at, row in enumerate(x.unbind(1)):
        levels.append(torch.tanh(levels[-1] * (at != reset) + row))
    return torch.stack(levels[1:], 1)


def is_compiled_inference():
    return torch.compiler.is_compiling() and not torch.is_grad_enabled()


PAIRS = {
    "a NaN is lost": Pair(
        lambda x: ops.max(x, -1),
        ("n 3",),
        lambda x: x.amax(-1),
        lambda x: x.masked_fill(x.isnan(), -inf).amax(-1),
    ),
    "an infinity is made finite": Pair(
        lambda a, b: a + b, ("n", "n"), lambda a, b: a + b, lambda a, b: a + b.clamp(max=3e38)
    ),
    "a mask multiplies": Pair(
        lambda x, keep: ops.where(keep, x, 0),
        ("n 2", "bool[n 2]"),
        lambda x, keep: torch.where(keep, x, 0),
        lambda x, keep: x * keep,
    ),
    "elu loses tiny inputs": Pair(
        ops.elu,
        ("n 4",),
        lambda x: nn.functional.elu(x),
        lambda x: torch.where(x > 0, x, x.clamp(max=0).exp() - 1),
    ),
    "a gradient saturates": Pair(
        ops.sin, ("n",), lambda x: x.sin(), lambda x: through_half(x).sin(), "gradients"
    ),
    "indices have 8 bits": Pair(
        lambda i, x: ops.take(TABLE, i) * x,
        ("int[n]", "n"),
        lambda i, x: table(x)[i] * x,
        lambda i, x: table(x)[i.to(torch.int8).long()] * x,
    ),
    "a clip stops one short": Pair(
        lambda i, x: ops.take(TABLE, ops.clip(i, 0, 2999)) * x,
        ("int[n]", "n"),
        lambda i, x: table(x)[i.clamp(0, 2999)] * x,
        lambda i, x: table(x)[i.clamp(0, 2998)] * x,
    ),
    "only a large batch is wrong": Pair(
        lambda x: ops.sum(x, 0),
        ("batch 3",),
        lambda x: x.sum(0),
        lambda x: x[:32768].sum(0),
        is_large=True,
    ),
    "a loop forgets": Pair(
        smooth, ("batch time",), smoothed, lambda x: smoothed(x, reset=1024), is_large=True
    ),
    "a large gradient is wrong among kinks": Pair(
        lambda x: ops.relu(ops.cos(x)),
        ("batch 16",),
        lambda x: x.cos().relu(),
        lambda x: torch.cat([x[:5000], x[5000:].detach()]).cos().relu(),
        "gradients",
        is_large=True,
    ),
    "only compiled inference is wrong": Pair(
        ops.tanh,
        ("batch",),
        lambda x: x.tanh(),
        lambda x: x.tanh() + (len(x) > 32768 and is_compiled_inference()),
        "compiled",
        is_large=True,
    ),
}
QUICK = [
    pytest.param(name, marks=[pytest.mark.slow] * (name.startswith(("a loop", "only compiled"))))
    for name in PAIRS
]


def port(function):
    class Port(nn.Module):
        def forward(self, *arrays):
            return function(*arrays)

    return Port()


def against(checked, pair, function, **options):
    spec = as_layer(pair.function, *pair.shapes)
    return checked(spec, against={"torch": lambda: port(function)}, **options)


@pytest.mark.parametrize("name", QUICK)
def test_the_wrong_port_fails(checked, name):
    pair = PAIRS[name]
    options = {"checks": [pair.check], "shrinks": False, "enlarges": pair.is_large}
    failures = against(checked, pair, pair.wrong, **options).failures
    assert failures
    for failure in failures:  # a wrong number, and not a port that raised
        assert failure.got is not None, failure.message


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_with_default_settings_the_right_one_passes_and_the_usual_cases_cannot_tell(checked, name):
    pair = PAIRS[name]
    report = against(checked, pair, pair.right)
    assert report.ok, str(report)
    failures = against(
        checked, pair, pair.wrong, shrinks=pair is not PAIRS["a loop forgets"]
    ).failures
    assert pair.check in {failure.check for failure in failures}
    assert against(checked, pair, pair.wrong, checks=[pair.check], examples=24).ok


def test_a_domain_keeps_nan_away(checked):
    pair = PAIRS["a NaN is lost"]
    options = {"checks": ["values"], "domains": {"a": (-inf, inf)}, "enlarges": False}
    assert against(checked, pair, pair.wrong, **options).ok


@pytest.mark.parametrize(("rest", "is_right"), [(nan, True), (0, False)])
def test_a_zero_may_hide_a_nan_but_only_from_its_own_entries(checked, rest, is_right):
    def forward(x):
        return torch.stack([x[0].nan_to_num(rest) + x[1], x[1]])

    pair = Pair(lambda x: x @ np.array([[1.0, 0], [1, 1]]), ("2",), None, None)
    options = {"checks": ["values"], "examples": 0, "cases": [Case({"a": [nan, 1]})]}
    report = against(checked, pair, forward, shrinks=False, **options)
    assert (report.ok, report.results[0].judged) == (is_right, 1)


def test_the_script_of_a_large_gradient_keeps_its_scale(checked, monkeypatch):
    pair, case = PAIRS["a gradient saturates"], Case({"a": [0.5, 1]}, loss_scale=1e7)
    options = {"checks": ["gradients"], "examples": 0, "cases": [case], "shrinks": False}
    [failure] = against(checked, pair, pair.wrong, **options).failures
    assert failure.message.endswith("with the loss times 1e+07")
    monkeypatch.setattr("isolayer.conformance.check", checked)
    with pytest.raises(SystemExit, match="1"):
        exec(failure.script, {})


@pytest.mark.parametrize("scale", [-1, nan, inf, "1"])
def test_a_bad_loss_scale_is_refused(checked, scale):
    with pytest.raises(SpecError, match="Give a finite number from 0 up"):
        checked(as_layer(ops.sin, "n"), cases=[Case({"a": [1]}, loss_scale=scale)])
