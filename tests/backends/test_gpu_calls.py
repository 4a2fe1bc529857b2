"""The GPU calls that JAX and TensorFlow emit. XLA would accept any PTX, whatever its parameters."""

import re
from pathlib import Path

import own_kernels
import pytest
from installed import jax, tf
from kernel_uses import USES, X
from pretend_gpu import claim_gpu, trust_kernels

from isolayer.backends import lower
from isolayer.backends.runtime import recipes
from isolayer.conformance.cases.trials import as_layer
from isolayer.kernels.machinery import ptx
from isolayer.kernels.machinery.ptx import XlaCall, entry_parameters
from isolayer.spec import ops

# With the launches of a call and its backward pass.
CALLS = {name: (function, X.shape, count) for name, (function, count) in USES.items()}
CALLS["connections"] = USES["connections"][0], X.shape, 14
CALLS["grouped"] = USES["grouped"][0], X.shape, 9
CALLS["loss"] = USES["loss"][0], X.shape, 4
CALLS["graph"] = USES["graph"][0], X.shape, 29
CALLS["segments"] = USES["segments"][0], X.shape, 10
CALLS["top-k"] = lambda x: ops.keep_top_k(x, 8), (100_352, 64), 1
CALLS["top-k in parts"] = lambda x: ops.keep_top_k(x, 10_035), (32, 100_352), 5
CALLS["a user's, with scratch and a zeroed sum"] = (
    own_kernels.USES["several of each"][0],
    X.shape,
    3,
)
# Launches that two passes or kernels both make, such as a sort of the same ids. XLA keeps one.
REPEATED = {"connections": 1, "grouped": 3, "graph": 4, "segments": 3}
_TYPES = {"float32": "f32", "int32": "i32", "int64": "i64", "bool": "i1", "uint8": "ui8"}
_HLO_TYPES = {"s32": "i32", "s64": "i64", "pred": "i1", "u8": "ui8"}
each_call = pytest.mark.parametrize(
    "name",
    [
        name if name in ("masked", "top-k") else pytest.param(name, marks=pytest.mark.slow)
        for name in CALLS
    ],
)


@pytest.fixture
def launches(first_use, monkeypatch):
    """By name and buffers, each launch that a bridge compiles."""
    found = {}

    def xla_call(schedule, launch, architecture, real=ptx.xla_call):
        call, step = real(schedule, launch, architecture), schedule.steps[launch]
        buffers = [(*x.shape, _TYPES[x.dtype]) for x in call.operands + call.outputs]
        found[call.texts["name"], *("x".join(map(str, x)) for x in buffers)] = step
        return call

    claim_gpu(monkeypatch)
    trust_kernels(monkeypatch)
    monkeypatch.setattr(ptx, "xla_call", xla_call)
    recipes._load.cache_clear()
    yield found
    recipes._load.cache_clear()


def model_of(name, backend):
    function, shape, _ = CALLS[name]
    return lower(as_layer(function, " ".join(map(str, shape))), backend, kernels="require")


def jax_step(name):
    model = model_of(name, "jax")
    return jax.jit(jax.value_and_grad(lambda x: model(x).sum()))


def assert_matches(call, buffers, launches):
    code = re.sub(r"\\+([0-9A-F]{2})", lambda m: chr(int(m[1], 16)), call)
    launch = launches[re.search(r"\.entry (\w+)", code)[1], *buffers]
    assert len(buffers) == len(entry_parameters(code))
    assert ".target sm_90" in code
    assert f".reqntid {re.search(r'block_x = ([0-9]+)', call)[1]}" in code
    assert f"grid_x = {launch.grid[0]} " in call


@each_call
def test_jax(name, launches):
    traced = jax_step(name).trace(jax.ShapeDtypeStruct(CALLS[name][1], "float32"))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    calls = [line for line in text.splitlines() if f"@{XlaCall.target}" in line]
    assert len(calls) == CALLS[name][2]
    for call in calls:
        assert_matches(call, re.findall(r"tensor<(\w+)>", call.rpartition("} : ")[2]), launches)


@each_call
def test_tensorflow(name, launches):
    model = model_of(name, "tensorflow")

    @tf.function(jit_compile=True, autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x)
        return y, tape.gradient(y, x)

    text = step.experimental_get_compiler_ir(tf.TensorSpec(CALLS[name][1]))(stage="hlo")
    calls = [line for line in text.splitlines() if XlaCall.target in line]
    assert len(calls) == CALLS[name][2]
    for call in calls:
        outputs, inputs = re.search(
            r"= (.*?) custom-call\(.*?layout_constraints={(.*?)}}", call
        ).groups()
        found = re.findall(r"(\w+)\[([\d,]*)\]", inputs + outputs)
        buffers = [
            f"{sizes.replace(',', 'x')}x{_HLO_TYPES.get(kind, kind)}" for kind, sizes in found
        ]
        assert_matches(call, buffers, launches)


@pytest.mark.xla_gpu
@pytest.mark.parametrize("name", CALLS)
def test_xlas_gpu_compiler_takes_the_step(name, launches):
    from jax.experimental import topologies

    card = Path(__file__).with_name("h100.txtpb").read_text()
    topology = topologies.get_topology_desc("h100", "cuda", target_config=card, topology="1x1x1")
    place = jax.sharding.SingleDeviceSharding(topology.devices[0])
    x = jax.ShapeDtypeStruct(CALLS[name][1], "float32", sharding=place)
    text = jax_step(name).lower(x).compile().as_text()
    assert text.count(f'custom_call_target="{XlaCall.target}"') == CALLS[name][2] - REPEATED.get(
        name, 0
    )
