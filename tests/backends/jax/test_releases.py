import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from packaging.requirements import Requirement

from isolayer.backends import lower, native
from isolayer.backends.jax import releases
from isolayer.cli import doctor, main
from isolayer.layers import Dense

PYPROJECT = Path(__file__).parents[3] / "pyproject.toml"


@pytest.fixture(params=releases.FAULTY)
def faulty(request, monkeypatch):
    def version(package, real=metadata.version):
        return request.param if package == "jaxlib" else real(package)

    monkeypatch.setattr(metadata, "version", version)
    releases.known_fault.cache_clear()
    yield request.param
    releases.known_fault.cache_clear()


def test_making_a_model_warns(faulty):
    for make in (lambda: lower(Dense(2, 2), "jax"), lambda: native(Dense, "jax")(2, 2)):
        with pytest.warns(releases.FaultyReleaseWarning, match=f"JAX {faulty} .*pip install"):
            make()


def test_doctor_says_so(faulty, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "_try_kernels", lambda console: True)
    assert main(["doctor"]) == 1
    assert f"JAX {faulty} miscompiles" in capsys.readouterr().out


def test_the_extra_excludes_them():
    extra = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]["optional-dependencies"]["jax"]
    requirements = [*map(Requirement, extra)]
    assert {each.name for each in requirements} == {"jax", "jaxlib"}
    for each in requirements:
        assert [*each.specifier.filter(["0.10.1", *releases.FAULTY, "0.11.1"])] == [
            "0.10.1",
            "0.11.1",
        ]


@pytest.mark.skipif(bool(releases.known_fault()), reason="it is known to be faulty")
def test_the_installed_release_has_neither_fault():
    rng = np.random.default_rng(0)
    w, x = (rng.standard_normal((rows, 3), np.float32) for rows in (3, 40_000))
    found = jax.jit(lambda w, x: jnp.sum((w @ x.T) ** 2, 0))(w, x)
    np.testing.assert_allclose(found, np.sum((w @ x.T) ** 2, 0), 1e-4, 1e-4)
    for shape in ((3, 1, 2, 2, 8, 8, 8), (3, 2, 2, 2, 2, 8, 8, 8)):
        a, b = rng.standard_normal((2, *shape), np.float32)
        found = jax.jit(lambda a, b: jnp.sum(a * b, 3))(a, b)
        np.testing.assert_allclose(found, np.sum(a * b, 3), 1e-4, 1e-4)


PADDED_SUMS = """
import jax, numpy as np
from isolayer import layers, lower, ops
x = np.random.default_rng(0).standard_normal((256, 10, 128), np.float32)
for pick in (
    lambda y: y[:, 0],
    lambda y: y[:, -1],
    lambda y: y[:, [0]],
    lambda y: ops.split(y, 10, 1)[0],
    lambda y: ops.sum(ops.pad(ops.tanh(y[:, :1]), {1: (0, 9)}), (0, 1)) / 256,
):
    model = lower(layers.Sequential([layers.Dense(128, 128), pick, ops.tanh]), "jax")
    step = jax.value_and_grad(lambda params, x: model.bind(params)(x).mean())
    both = (jax.tree.leaves(f(model.params(), x)) for f in (jax.jit(step), step))
    for got, expected in zip(*both):
        np.testing.assert_allclose(got, expected, 1e-3, 1e-6)
"""


@pytest.mark.promises
def test_a_sum_of_a_padded_axis_of_size_1_is_right_under_jit():
    """In a process of its own, with XLA's usual options, since the fault may also abort."""
    done = subprocess.run([sys.executable, "-c", PADDED_SUMS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
