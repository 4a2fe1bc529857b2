"""A GPU kernel that is wrong, or that cannot be built, gives way to the plain form."""

import warnings

import pytest
from frameworks import each_framework, gradients
from kernel_uses import USES, X, assert_close
from pretend_gpu import claim_gpu, interpret_launches, trust_kernels

from isolayer.backends import loading, lower
from isolayer.backends.fast_ops import KernelWarning
from isolayer.conformance.trials import as_layer
from isolayer.kernels.kernel import Kernel, LaunchError
from isolayer.layers import MaskedDense
from isolayer.spec import SpecError, init

LAYER = MaskedDense(33, 4, init.bernoulli(0.5), "tanh")


@pytest.fixture(autouse=True)
def fresh_code(first_use):
    """Generated code remembers its traces, and that a kernel has failed."""
    loading._load.cache_clear()
    yield
    loading._load.cache_clear()


def assert_gives_way(backend, reason):
    with pytest.warns(KernelWarning, match=reason) as caught:
        for rows in (5, 3):
            found = gradients(lower(LAYER, backend), X[:rows])
            assert_close(found, gradients(lower(LAYER, "torch", kernels="off"), X[:rows]))
    assert [each.category for each in caught].count(KernelWarning) == 1
    with pytest.raises(SpecError, match=reason):
        gradients(lower(LAYER, backend, kernels="require"), X)


@pytest.mark.slow
@each_framework
@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_each_sound_kernel_passes(backend, name, dtype, monkeypatch):
    interpret_launches(monkeypatch)
    with warnings.catch_warnings():
        warnings.simplefilter("error", KernelWarning)
        assert lower(as_layer(USES[name][0], "5 33"), backend, dtype=dtype)(X).shape[0] == 5


@each_framework
def test_a_wrong_backward_pass_is_noticed(backend, monkeypatch):
    def launch(kernel, *details, real=Kernel.launch, **options):
        return real(
            kernel, *details, **options | {"then": None} if "backward" in options else options
        )

    interpret_launches(monkeypatch)
    monkeypatch.setattr(Kernel, "launch", launch)
    assert_gives_way(backend, "differs from the plain form")


@each_framework
@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_later_shape_that_does_not_compile(backend, failing, monkeypatch):
    def launch(kernel, *details, real=Kernel.launch, **options):
        if ("backward" in options) == (failing == "backward"):
            raise LaunchError("out of registers")
        return real(kernel, *details, **options)

    (claim_gpu if backend == "jax" else interpret_launches)(monkeypatch)
    trust_kernels(monkeypatch)
    monkeypatch.setattr(Kernel, "launch", launch)
    if backend == "tensorflow":  # its NumPy function would turn the error into one of its own
        from isolayer.backends.tensorflow import bridge

        def on_gpu(op, arrays, sizes, backward, real=bridge._on_gpu):
            op.kernel.launch(bridge._layouts(arrays), sizes, **op.options(backward))
            return real(op, arrays, sizes, backward)

        monkeypatch.setattr(bridge, "_on_gpu", on_gpu)
    assert_gives_way(backend, "out of registers")


def test_a_triton_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    claim_gpu(monkeypatch)
    assert_gives_way("jax", "NotADirectoryError")
