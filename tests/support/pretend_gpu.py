"""Sends each bridge down its GPU route. Only the launch itself is replaced, by the interpreter."""

import numpy as np

from isolayer.backends import fast_ops
from isolayer.backends.jax import bridge as jax_bridge
from isolayer.backends.tensorflow import bridge as tensorflow_bridge
from isolayer.backends.torch import bridge as torch_bridge
from isolayer.backends.torch.arrays import from_numpy, to_numpy
from isolayer.kernels import interpreter


def claim_gpu(monkeypatch, architecture=90):
    """JAX and TensorFlow then emit real GPU calls, which cannot run here."""
    monkeypatch.setattr(jax_bridge, "gpu_architecture", lambda: architecture)
    monkeypatch.setattr(tensorflow_bridge, "gpu_architecture", lambda: architecture)
    monkeypatch.setattr(tensorflow_bridge, "_device_kind", lambda x: "gpu")
    monkeypatch.setattr(torch_bridge, "_kind", lambda device: "gpu")


def trust_kernels(monkeypatch):
    monkeypatch.setattr(fast_ops, "compare_on_gpu", lambda *details: None)


def interpret_launches(monkeypatch):
    def in_torch(launch, inputs):
        found = interpreter._guarded_run(launch, [*map(to_numpy, inputs)])
        return [from_numpy(np.array(y)) for y in found]

    def in_jax(op, architecture, *details):
        return jax_bridge._on_host(op, "interpret", *details)

    def in_tensorflow(op, *details):
        return tensorflow_bridge._on_host(op, "interpret", *details)

    claim_gpu(monkeypatch)
    monkeypatch.setattr(torch_bridge, "_launch_on_gpu", in_torch)
    monkeypatch.setattr(jax_bridge, "_on_gpu", in_jax)
    monkeypatch.setattr(tensorflow_bridge, "_on_gpu", in_tensorflow)
