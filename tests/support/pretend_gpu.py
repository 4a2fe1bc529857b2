"""Sends each bridge down its GPU route. Only the launch itself is replaced, by the interpreter."""

import importlib

import numpy as np
from installed import MISSING

from isolayer.backends import fast_ops
from isolayer.kernels import interpreter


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
    _patch(monkeypatch, "torch", "_kind", lambda device: "gpu")


def trust_kernels(monkeypatch):
    monkeypatch.setattr(fast_ops, "compare_on_gpu", lambda *details: None)


def interpret_launches(monkeypatch):
    def in_torch(launch, inputs):
        from isolayer.backends.torch.arrays import from_numpy, to_numpy

        found = interpreter._guarded_run(launch, [*map(to_numpy, inputs)])
        return [from_numpy(np.array(y)) for y in found]

    def in_jax(op, architecture, *details):
        return _bridge("jax")._on_host(op, "interpret", *details)

    def in_tensorflow(op, *details):
        return _bridge("tensorflow")._on_host(op, "interpret", *details)

    claim_gpu(monkeypatch)
    _patch(monkeypatch, "torch", "_launch_on_gpu", in_torch)
    _patch(monkeypatch, "jax", "_on_gpu", in_jax)
    _patch(monkeypatch, "tensorflow", "_on_gpu", in_tensorflow)
