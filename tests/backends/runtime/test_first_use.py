"""A GPU kernel that is wrong, or that cannot be built, gives way to the plain form."""

import warnings

import numpy as np
import pytest
from frameworks import each_framework, gradients
from installed import torch
from kernel_uses import USES, X, assert_close
from pretend_gpu import claim_gpu, interpret_launches, trust_kernels

from isolayer.backends import lower
from isolayer.backends.runtime import recipes
from isolayer.backends.runtime.dispatch import KernelWarning
from isolayer.conformance.cases.trials import as_layer
from isolayer.kernels.machinery import machine
from isolayer.kernels.machinery.bound import BoundKernel, LaunchError, as_launch_error
from isolayer.kernels.machinery.schedule import schedule_of
from isolayer.layers import MaskedDense, TopK
from isolayer.spec import SpecError, init, ops

LAYER = MaskedDense(33, 4, init.bernoulli(0.5), "tanh")


@pytest.fixture(autouse=True)
def fresh_code(first_use):
    """Generated code remembers its traces, and that a kernel has failed."""
    recipes._load.cache_clear()
    yield
    recipes._load.cache_clear()


def assert_gives_way(backend, reason):
    with pytest.warns(KernelWarning, match=reason) as caught:
        for rows in (5, 3):
            found = gradients(lower(LAYER, backend), X[:rows])
            assert_close(found, gradients(lower(LAYER, backend, kernels="off"), X[:rows]))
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
    def call(kernel, role, *details, real=BoundKernel.call, **options):
        found = real(kernel, role, *details, **options)
        if role == "triton_backward":
            found.constants["ACTIVATION"] = None
        return found

    interpret_launches(monkeypatch)
    monkeypatch.setattr(BoundKernel, "call", call)
    assert_gives_way(backend, "differs from the plain form")


@each_framework
@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_later_shape_that_does_not_compile(backend, failing, monkeypatch):
    def call(kernel, role, *details, real=BoundKernel.call, **options):
        if role == ("triton_backward" if failing == "backward" else "triton"):
            raise LaunchError("out of registers")
        return real(kernel, role, *details, **options)

    (claim_gpu if backend == "jax" else interpret_launches)(monkeypatch)
    trust_kernels(monkeypatch)
    monkeypatch.setattr(BoundKernel, "call", call)
    if backend == "tensorflow":  # its NumPy function would turn the error into one of its own
        from isolayer.backends.tensorflow import bridge

        def on_gpu(op, arrays, sizes, backward, real=bridge._on_gpu):
            schedule_of(op.kernel, bridge._layouts(arrays), sizes, backward)
            return real(op, arrays, sizes, backward)

        monkeypatch.setattr(bridge, "_on_gpu", on_gpu)
    assert_gives_way(backend, "out of registers")


def test_a_triton_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file/cache"))
    claim_gpu(monkeypatch)
    assert_gives_way("jax", "NotADirectoryError")


@each_framework
def test_an_unknown_architecture(backend, monkeypatch):
    claim_gpu(monkeypatch, 130)
    assert_gives_way(backend, "'sm_130' is unknown.*upgrade isolayer")


@each_framework
def test_a_driver_that_is_too_old(backend, monkeypatch):
    claim_gpu(monkeypatch)  # PyTorch's launch then fails, for want of any driver
    monkeypatch.setattr(machine, "driver_release", lambda: (11, 8))
    assert_gives_way(backend, "too old: it runs CUDA 11.8.*Upgrade the driver")


def test_a_missing_c_compiler(tmp_path, monkeypatch):
    def build_launcher(*details):
        from triton.runtime.build import compile_module_from_src

        with as_launch_error():
            compile_module_from_src("", "launcher")

    claim_gpu(monkeypatch)
    lower(LAYER, "torch")
    monkeypatch.setattr("isolayer.backends.torch.bridge._launch_on_gpu", build_launcher)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert_gives_way("torch", "needs a C compiler.*Install gcc")


def test_an_unfit_machine_warns_once_for_all_kernels_even_after_a_refusal(monkeypatch):
    claim_gpu(monkeypatch, 130)
    with pytest.raises(SpecError, match="sm_130"):
        lower(LAYER, "torch", kernels="require")(X)
    with pytest.warns(KernelWarning, match="every GPU kernel") as caught:
        lower(LAYER, "torch")(X)
        assert len(caught) == 1
        lower(TopK(k=2), "torch")(X)
    assert len(caught) == 1


def test_first_use_waits_for_the_end_of_a_cuda_graphs_capture(monkeypatch):
    model, compared = lower(LAYER, "torch"), []
    from isolayer.backends.torch import bridge

    interpret_launches(monkeypatch)
    monkeypatch.setattr(bridge._Dispatcher, "card", lambda self, x: torch.device("cuda", 0))
    monkeypatch.setattr(
        "isolayer.backends.runtime.first_use.try_on_gpu", lambda *given: compared.append(given)
    )
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert_gives_way("torch", "Call the model once before the capture")
    assert not compared
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    expected = model(X)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert_close(lower(LAYER, "torch", kernels="require")(X), expected)
    assert len(compared) == 1


@pytest.mark.parametrize(
    ("shape", "tried"), [((4, 500), (2, 3)), ((4, 1), (4, 1)), ((2, 4, 500), (2, 4, 67))]
)
def test_where_no_example_suits_the_call_small_arrays_are_drawn(shape, tried):
    double, seen = ops.kernel(is_verified=True)(lambda x: 2 * x), []
    double.examples(lambda: [(np.ones((2, 3)),)])

    @double.cpu
    def on_cpu(x, out):
        seen.append(x.shape)
        out[...] = 2 * x

    spec = as_layer(double, " ".join(map(str, shape)))
    assert lower(spec, "torch", kernels="require")(np.ones(shape)).sum() == 2 * np.prod(shape)
    assert ({*seen[:-1]}, seen[-1]) == ({tried}, shape)
