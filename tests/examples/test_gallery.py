"""Each layer of the gallery beside its plain PyTorch version, and under the conformance suite."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from frameworks import FRAMEWORKS
from installed import needs, torch

from isolayer import lower
from isolayer.cli import main

ROOT = Path(__file__).parents[2]
FILES = {file.stem: file for file in sorted(ROOT.glob("examples/gallery/*.py"))}


def as_tuple(outputs):
    return outputs if isinstance(outputs, tuple) else (outputs,)


@pytest.mark.parametrize("name", FILES)
def test_values_and_gradients_are_pytorchs(name, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.syspath_prepend(ROOT)
    pair = importlib.import_module(f"benchmarks.gallery.{name}").pair
    spec, peer, inputs, peer_inputs, shared = pair(is_small=True)
    model = lower(spec, "torch")
    expected = [y.movedim(1, -1) if y.ndim == 4 else y for y in as_tuple(peer(*peer_inputs))]
    got = as_tuple(model(*inputs))
    torch.testing.assert_close([*got], expected, atol=1e-5, rtol=1e-4)
    for outputs in got, expected:
        sum(y.sin().sum() for y in outputs).backward()
    for path, gradient_in in shared.items():
        wanted = gradient_in(peer)
        assert wanted.any()
        found = model.get_parameter(path).grad
        np.testing.assert_allclose(found, wanted, atol=1e-4 * float(wanted.abs().max()))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_it_passes_every_check(name):
    needs(*FRAMEWORKS)
    assert main(["check", str(FILES[name])]) == 0
