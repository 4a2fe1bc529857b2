"""Sends each bridge down its GPU route. Only the launch itself is replaced, by the interpreter."""

import importlib
import sys

import numpy as np
import pytest
from installed import FRAMEWORKS, MISSING

from isolayer.backends.runtime import first_use
from isolayer.conformance.workers.drivers import find_driver
from isolayer.conformance.workers.drivers.base import NotApplicableError
from isolayer.kernels.machinery import interpreter
from isolayer.kernels.machinery.architectures import find_architecture


def _bridge(backend):
    return importlib.import_module(f"isolayer.backends.{backend}.bridge")


def _patch(monkeypatch, backend, name, value):
    if backend not in MISSING:
        monkeypatch.setattr(_bridge(backend), name, value)


def claim_gpu(monkeypatch, architecture=90):
    """JAX and TensorFlow then emit real GPU calls, which cannot run here."""
    _patch(monkeypatch, "jax", "gpu_architecture", lambda: architecture)
    _patch(monkeypatch, "tensorflow", "gpu_architecture", lambda: architecture)
    _patch(monkeypatch, "tensorflow", "_device_kind", lambda x: "gpu")
    _patch(monkeypatch, "torch", "gpu_architecture", lambda device: architecture)
    _patch(monkeypatch, "torch", "gpu_name", lambda device: "a pretended GPU")
    _patch(monkeypatch, "torch", "_kind", lambda device: "gpu")


def trust_kernels(monkeypatch):
    monkeypatch.setattr(first_use, "try_on_gpu", lambda *details: None)


def interpret_launches(monkeypatch, architecture=90):
    def in_torch(schedule, inputs):
        from isolayer.backends.torch.arrays import from_numpy, to_numpy

        found = interpreter.interpret(schedule, [*map(to_numpy, inputs)])
        return [from_numpy(np.array(y)) for y in found]

    def in_jax(op, architecture, *details):
        find_architecture(architecture)
        return _bridge("jax")._on_host(op, "interpret", *details)

    def in_tensorflow(op, *details):
        find_architecture(architecture)
        return _bridge("tensorflow")._on_host(op, "interpret", *details)

    claim_gpu(monkeypatch, architecture)
    _patch(monkeypatch, "torch", "_launch_on_gpu", in_torch)
    _patch(monkeypatch, "jax", "_on_gpu", in_jax)
    _patch(monkeypatch, "tensorflow", "_on_gpu", in_tensorflow)
    _patch(monkeypatch, "tensorflow", "_GPU", "CPU")


def in_a_worker(architecture=90, wrong_in=None):
    """For the start of a conformance worker. Its first use of a kernel finds `wrong_in` wrong."""
    if "isolayer.conformance.workers.process" not in sys.orig_argv:
        return
    backend, monkeypatch = sys.orig_argv[-1], pytest.MonkeyPatch()
    driver = find_driver(backend)

    def prepare(real=driver.prepare):
        real()
        interpret_launches(monkeypatch, architecture)
        return ["a pretended GPU"]

    def try_on_gpu(kernel, dtypes, probe, plain, by_kernel, real=first_use.try_on_gpu):
        def doubled(*details):
            return [2 * y for y in by_kernel(*details)]

        real(kernel, dtypes, probe, plain, doubled if wrong_in in dtypes else by_kernel)

    def second_device(self):
        raise NotApplicableError("every device passes for the GPU here")

    monkeypatch.setattr(driver, "second_device", second_device)
    MISSING.update({*FRAMEWORKS} - {backend})  # so that no other is imported
    monkeypatch.setattr(driver, "prepare", prepare)
    monkeypatch.setattr(first_use, "try_on_gpu", try_on_gpu)
