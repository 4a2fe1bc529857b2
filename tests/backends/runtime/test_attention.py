"""Long inputs and large caches, at small sizes: each route gives what the whole scores give."""

import contextlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from installed import FRAMEWORKS, jax, needs, tf, torch

from isolayer.backends import lower
from isolayer.backends.runtime import attention as routes
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops

promises, slow = pytest.mark.promises, pytest.mark.slow
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, "float32")


def flags(*shape):
    return RANDOM.random(shape) < 0.6


def causal_at(q, k, v, at, mask=None):
    return ops.attention(q, k, v, mask, causal=True, offset=at)


def causal(q, k, v, mask=None):
    return ops.attention(q, k, v, mask, causal=True, scale=0.7)


Q, K, V = normal(2, 4, 7, 3), normal(2, 2, 8, 3), normal(2, 2, 8, 3)
BIAS = np.where(flags(4, 7, 8), normal(4, 7, 8), -np.inf)
BIAS[0, 1] = -np.inf
CASES = {
    "everything": (causal_at, Q, K, V, np.array([-2, 3]), BIAS),
    "a step": (causal_at, Q[:, :, :1], K, V, np.array(4)),
    "plain": (ops.attention, Q, K, V),
    "causal": (causal, Q, K, V),
    "more queries than keys": (causal, Q, K[:, :, :5], V[:, :, :5]),
    "padding": (causal, Q, K, V, flags(2, 1, 1, 8)),
    "a mask of rows": (ops.attention, Q, K, V, flags(7, 1)),
    "a bias of keys": (ops.attention, Q, K, V, normal(8)),
    "a whole mask": (ops.attention, Q, K, V, flags(7, 8)),
    "no heads": (causal, Q[0, 0], K[0, 0], normal(8, 5)),
    "broadcast": (causal, Q[0], K[0, 0], normal(3, 2, 1, 8, 2), flags(8)),
    "one key head": (causal_at, Q[:, :, :1], K[:, :1], V[:, :1], np.array(2)),
    "one query head": (causal_at, Q[:, :1], K, V[:1], np.array(1)),
    "an int": (lambda q, k, v: causal_at(q, k, v, 2), Q[0], K[0], V[:, :1]),
    "before every key": (causal_at, Q, K, V, np.array(-9)),
    "a step before every key": (causal_at, Q[:, :, :1], K, V, np.array(-1)),
    "after every key": (causal_at, Q, K, V, np.array(2**31 - 1)),
    "no batch": (causal_at, Q[:0], K[:0], V[:0], np.zeros(0, int)),
    "no queries": (causal_at, Q[:, :, :0], K, V, np.array(1)),
}


@pytest.fixture
def shrink(monkeypatch):
    def shrink(most_scores=4):
        monkeypatch.setattr(routes, "MOST_SCORES", most_scores)
        monkeypatch.setattr(routes, "MOST_SLOTS", 2)
        monkeypatch.setattr(routes, "BLOCK", 3)

    return shrink


def spec_of(name):
    return spec_for(*CASES[name]), [*CASES[name][1:]]


def spec_for(function, *arrays):
    kinds = {"f": "float", "i": "int", "b": "bool"}
    patterns = [f"{kinds[x.dtype.kind]}[{' '.join(map(str, x.shape))}]" for x in arrays]
    return as_layer(function, *patterns)


def is_float(x):
    return x.dtype.kind == "f"


def in_torch(model, arrays, is_compiled):
    given = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
    if is_compiled:
        torch.compiler.reset()
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    y = model(*given)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), [x for x in given if x.requires_grad])


def in_jax(model, arrays, is_compiled):
    def loss(*given):
        y = model(*given)
        return jax.numpy.sin(y).sum(), y

    step = jax.grad(loss, [at for at, x in enumerate(arrays) if is_float(x)], has_aux=True)
    gradients, y = (jax.jit(step) if is_compiled else step)(*arrays)
    return y, *gradients


def in_tensorflow(model, arrays, is_compiled):
    given = [*map(tf.constant, arrays)]
    floats = [x for x in given if x.dtype.is_floating]
    if is_compiled:  # with the tape outside, which asks the most of it
        model = tf.function(model, jit_compile=is_compiled == "xla")
    with tf.GradientTape() as tape:
        tape.watch(floats)
        y = model(*given)
        loss = tf.reduce_sum(tf.sin(y))
    return y, *tape.gradient(loss, floats)


RUNS = {"torch": in_torch, "jax": in_jax, "tensorflow": in_tensorflow}
WAYS = [*((name, way) for name in FRAMEWORKS for way in (False, True)), ("tensorflow", "xla")]


def assert_all_close(found, expected):
    for got, wanted in zip(found, expected, strict=True):
        assert np.isfinite(np.asarray(got)).all()
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5, strict=True)


def marks_of(name, backend, way):
    if not way and (backend == "torch" or (backend, name) == ("tensorflow", "everything")):
        return ()
    return promises if name == "everything" else slow


@pytest.mark.parametrize(
    ("name", "backend", "way"),
    [
        pytest.param(name, *way, marks=marks_of(name, *way))
        for name in CASES
        for way in WAYS
        if way != ("jax", False) or name == "everything"
    ],
)
def test_blocks_give_the_values_and_gradients_of_the_whole(shrink, name, backend, way):
    spec, arrays = spec_of(name)
    model = lower(spec, backend)
    whole = RUNS[backend](model, arrays, backend == "jax")
    np.testing.assert_allclose(whole[0], lower(spec, "numpy")(*arrays), atol=1e-5)
    shrink()
    assert_all_close(RUNS[backend](model, arrays, way), whole)


@pytest.mark.parametrize(
    ("backend", "way"), [pytest.param(*way, marks=slow if way[1] else promises) for way in WAYS]
)
def test_the_end_of_a_large_cache_is_never_read(shrink, backend, way):
    spec, (q, k, v, at) = spec_of("a step")
    expected, spoiled = lower(spec, "numpy")(q, k, v, at), v.copy()
    spoiled[:, :, 6:] = np.nan
    shrink(most_scores=100)
    y = RUNS[backend](lower(spec, backend), [q, k, spoiled, at], way)[0]
    np.testing.assert_allclose(y, expected, atol=1e-5)


def dropping(q, k, v, mask):
    return ops.attention(q, k, v, mask, dropout=1e-12)


SLOTS = np.arange(20)
PAST, STEP = normal(2, 2, 20, 3), Q[:, :, :1]
BEGUN = np.reshape([0, 2], (2, 1, 1, 1)) <= SLOTS
BY_HEAD = np.arange(4)[:, None, None] == SLOTS % 5
UNSEEN_BY_GROUP = ~BY_HEAD.reshape(2, 2, 20).any(1)
# Each has the slots that no query sees, and then the function, query and further arguments.
STALE = {
    "a step": (SLOTS > 4, causal_at, STEP, np.array(4)),
    "rows": (
        (np.reshape([7, 9], (2, 1, 1)) < SLOTS) | ~BEGUN[:, 0],
        *(causal_at, Q, np.array([1, 3]), BEGUN),
    ),
    "a prompt": (SLOTS > 6, causal, Q),
    "before every key": (SLOTS >= 0, causal_at, STEP, np.array(-1)),
    "a ring": (SLOTS % 3 == 0, ops.attention, STEP, SLOTS % 3 > 0),
    "a bias for each head": (
        UNSEEN_BY_GROUP,
        *(ops.attention, Q, np.where(BY_HEAD, normal(4, 7, 20), -np.inf)),
    ),
    "dropout": (UNSEEN_BY_GROUP, dropping, STEP, BY_HEAD),
}


def stale_marks(name, backend, way, route):
    if (backend, way) == ("torch", False):
        return ()
    return promises if (name, route) == ("rows", "step") and way else slow


@pytest.mark.parametrize(
    ("name", "backend", "way", "route"),
    [
        pytest.param(name, *way, route, marks=stale_marks(name, *way, route))
        for name in STALE
        for way in WAYS
        for route in ("step", "blocks")
        if way != ("jax", False) and (name, route) != ("dropout", "blocks")
    ],
)
def test_slots_that_no_query_sees_may_hold_anything(shrink, name, backend, way, route):
    unseen, function, query, *others = STALE[name]
    spec = spec_for(function, query, PAST, PAST, *others)
    model, reference = (lower(spec, each, random="portable") for each in (backend, "numpy"))
    if route == "blocks":
        shrink()
    expected = reference(query, PAST, PAST, *others)
    run = RUNS[backend]
    clean = run(model, [query, PAST, PAST, *others], way and backend == "jax")
    np.testing.assert_allclose(clean[0], expected, atol=1e-5)
    junk = np.resize(np.float32([np.nan, np.inf, -np.inf, 3e38]), PAST.shape)
    arrays = [query, *[np.where(unseen[..., None], junk, PAST)] * 2, *others]
    np.testing.assert_array_equal(reference(*arrays), expected)
    assert_all_close(run(model, arrays, way), clean)
    if backend == "jax" or not way:  # with no gradient these take another route
        with torch.no_grad() if backend == "torch" else contextlib.nullcontext():
            assert_all_close([model(*arrays)], clean[:1])


@pytest.mark.parametrize("backend", [pytest.param(x, marks=slow) for x in FRAMEWORKS])
def test_a_mapped_step_ignores_stale_slots(backend):
    model = lower(spec_for(causal_at, STEP, PAST, PAST, np.array(0)), backend)
    offsets = np.array([2, 4])
    caches = np.stack([np.where(SLOTS[:, None] > at, np.nan, PAST) for at in offsets])

    def step(pair):
        return model(STEP, pair[0], pair[0], pair[1])

    if backend == "tensorflow":
        found = tf.vectorized_map(step, (tf.constant(caches), tf.constant(offsets)))
    elif backend == "torch":
        found = torch.vmap(step)((torch.tensor(caches), torch.tensor(offsets)))
    else:
        found = jax.vmap(step)((caches, offsets))
    assert_all_close(found, [np.asarray(step((PAST, np.array(at)))) for at in offsets])


def agrees_in_blocks(shrink, backend, derive):
    spec, (q, k, v, at, bias) = spec_of("everything")
    model = lower(spec, backend)
    convert = {"torch": lambda x: torch.tensor(x), "tensorflow": lambda x: tf.constant(x)}
    q, k, v, at, bias = map(convert.get(backend, np.asarray), (q, k, v, at, bias))
    whole = derive(lambda k, at=at: model(q, k, k, at, bias), k, at)
    shrink()
    assert_all_close(derive(lambda k, at=at: model(q, k, k, at, bias), k, at), whole)


@promises
def test_torchs_transforms_follow_the_blocks(shrink):
    def derive(f, k, at):
        x = k.clone().requires_grad_()
        [slope] = torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)
        [second] = torch.autograd.grad(slope.square().sum(), x)
        y = f(x)
        [several] = torch.autograd.grad(y, x, torch.stack([y, 1 - y]), is_grads_batched=True)
        mapped = torch.vmap(f)(torch.stack([k, -k]), torch.stack([at, at + 1]))
        return second, several, mapped, torch.func.jvp(f, (k,), (k,))[1]

    agrees_in_blocks(shrink, "torch", derive)


@slow
def test_jaxs_transforms_follow_the_tiles(shrink):
    def derive(f, k, at):
        def loss(k, at=at):
            return jax.numpy.sin(f(k, at)).sum()

        keys, offsets = np.stack([k, -k]), np.stack([at, at + 1])
        functions = [
            lambda k: jax.jvp(f, (k,), (k,))[1],
            lambda k: jax.jvp(jax.grad(loss), (k,), (k,))[1],
            jax.grad(lambda k: (jax.grad(loss)(k) ** 2).sum()),
            jax.grad(lambda k: jax.jvp(loss, (k,), (k,))[1]),
            jax.grad(lambda k: jax.vmap(loss, (None, 0))(k, offsets).sum()),
            jax.grad(lambda k: jax.vmap(loss)(keys * k).sum()),
            lambda k: jax.vmap(jax.grad(loss))(keys * k, offsets),
            jax.grad(jax.checkpoint(loss)),
            jax.jacfwd(loss),
        ]
        exported = jax.export.export(jax.jit(f))(k).serialize(vjp_order=1)
        loaded = jax.export.deserialize(exported).call
        return [jax.jit(each)(k) for each in (*functions, jax.grad(lambda k: loaded(k).sum()))]

    agrees_in_blocks(shrink, "jax", derive)


@slow
@pytest.mark.parametrize("way", [False, True, "xla"])
def test_tensorflows_transforms_follow_the_tiles(shrink, way):
    def slope_of(f, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(f(x)))
        return tape.gradient(loss, x)

    def tangent_of(f, x):
        with tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    def derive(f, k, at):
        def compiled(function):
            return tf.function(function, jit_compile=way == "xla") if way else function

        def mapped(x):
            return tf.vectorized_map(lambda xs: f(*xs), (tf.stack([x, -x]), tf.stack([at, at + 1])))

        return [
            compiled(lambda: slope_of(lambda x: slope_of(f, x), k))(),
            slope_of(lambda x: slope_of(compiled(f), x), k),
            compiled(lambda: tangent_of(f, k))(),
            tangent_of(compiled(f), k),
            compiled(lambda: tangent_of(lambda x: slope_of(f, x), k))(),
            compiled(lambda: slope_of(mapped, k))(),
        ]

    agrees_in_blocks(shrink, "tensorflow", derive)


OPEN = as_layer(
    causal_at, "batch 4 time 3", "batch 2 source 3", "batch 2 source 3", "int[]", "bool[source]"
)
OPEN_ARRAYS = Q, K, V, np.array(1), flags(8)


@slow
@pytest.mark.parametrize("lengths", [(7, 8), (None, 8), (None, None)])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_tensorflow_leaves_sizes_open(shrink, tmp_path, lengths, jit_compile):
    model, (time, source) = lower(OPEN, "tensorflow"), lengths
    whole = in_tensorflow(model, OPEN_ARRAYS, False)
    shapes = [None, 4, time, 3], [None, 2, source, 3], [None, 2, source, 3], [], [source]
    signature = [tf.TensorSpec(s, x.dtype) for s, x in zip(shapes, OPEN_ARRAYS, strict=True)]
    shrink()
    holder = tf.Module()
    holder.call = tf.function(lambda *xs: model(*xs), signature, jit_compile=jit_compile)
    assert_all_close(in_tensorflow(holder.call, OPEN_ARRAYS, False), whole)
    empty = Q[:0], K[:0], V[:0], *OPEN_ARRAYS[3:]
    assert in_tensorflow(holder.call, empty, False)[2].shape == K[:0].shape
    tf.saved_model.save(holder, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    for way in (False, "xla"):
        assert_all_close(in_tensorflow(lambda *xs: loaded.call(*xs), OPEN_ARRAYS, way), whole)


@slow
@pytest.mark.parametrize("lengths", [("7", "8"), ("t", "8"), ("t", "s")])
def test_a_jax_export_leaves_sizes_open(shrink, lengths):
    model, (time, source) = lower(OPEN, "jax"), lengths
    shapes = f"b, 4, {time}, 3", f"b, 2, {source}, 3", f"b, 2, {source}, 3", "", source
    arrays = tuple(map(jax.numpy.asarray, OPEN_ARRAYS))
    shrink()
    exported = jax.export.export(jax.jit(model))(*jax.export.symbolic_args_specs(arrays, shapes))
    np.testing.assert_allclose(
        exported.call(*arrays), lower(OPEN, "numpy")(*OPEN_ARRAYS), atol=1e-5
    )


@slow
@pytest.mark.parametrize("way", ["inductor", "export", "onnx"])
def test_torch_follows_other_sizes_and_offsets(shrink, way):
    model, given = lower(OPEN, "torch").eval(), tuple(map(torch.tensor, OPEN_ARRAYS))
    shrink()
    torch.compiler.reset()
    run = torch.compile(model, fullgraph=True, dynamic=True)
    if way != "inductor":
        free = torch.export.Dim.DYNAMIC
        sizes = [*[{0: free, 2: free}] * 3, {}, {0: free}]
        program = torch.export.export(model, given, dynamic_shapes=sizes)
        assert "isolayer." not in program.graph_module.code
        run = program.module() if way == "export" else torch.onnx.export(program)
    others = normal(3, 4, 5, 3), normal(3, 2, 9, 3), normal(3, 2, 9, 3), np.array(3), flags(9)
    for arrays in (OPEN_ARRAYS, others):
        y = run(*map(torch.tensor, arrays))
        expected = lower(OPEN, "numpy")(*arrays)
        np.testing.assert_allclose(y[0] if way == "onnx" else y, expected, atol=1e-5)


@pytest.mark.parametrize("backend", [pytest.param(x, marks=slow) for x in FRAMEWORKS])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_blocks_keep_16_bits(shrink, backend, dtype):
    spec, arrays = spec_of("everything")
    shrink()
    y = lower(spec, backend, dtype=dtype)(*arrays)
    assert str(y.dtype).strip("'>").endswith(dtype)
    y = y.float() if backend == "torch" else np.asarray(y).astype("float32")
    np.testing.assert_allclose(y, lower(spec, "numpy")(*arrays), atol=0.03)


def test_blocks_follow_autocast(shrink):
    spec, arrays = spec_of("everything")
    model, given = (
        lower(spec, "torch"),
        [torch.tensor(x, requires_grad=is_float(x)) for x in arrays],
    )
    whole = in_torch(model, arrays, False)
    shrink()
    with torch.autocast("cpu"):
        y = model(*given)
    assert y.dtype == torch.bfloat16
    y.float().sin().sum().backward()
    np.testing.assert_allclose(given[1].grad, whole[2], atol=0.06)


@slow
def test_jax_splits_tiles_by_batch_or_heads():
    needs("jax")
    script = Path(__file__).parents[2] / "support/two_devices/attention_in_jax.py"
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-3000:]
