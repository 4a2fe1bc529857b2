"""An update that is written in place gives what a copy would: values, gradients and the buffer."""

import numpy as np
import pytest
from caches import METHODS, Holder, Store
from frameworks import each_framework, run_training, tensor
from installed import jax, tf, torch

from isolayer import Buffer, Layer, buffer, check, init, lower, ops, shaped, state, static
from isolayer.backends import ModelWarning
from isolayer.spec import SpecError
from isolayer.spec.passes import in_place

X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
STARTS = [1, -2, 4, 9]


def in_torch(model, method, compiler=None, records=True):
    """Every call comes before any backward pass, which needs what each call read."""
    torch.compiler.reset()
    call = getattr(model, method)
    call = torch.compile(call, fullgraph=True, backend=compiler) if compiler else call
    xs = [torch.tensor(X * at, requires_grad=True) for at in STARTS]
    with torch.set_grad_enabled(records):
        ys = [call(x, torch.tensor(at)) for x, at in zip(xs, STARTS, strict=True)]
    slopes = []
    if records:
        total = sum(y.square().sum() for y in ys) + 0 * sum(x.sum() for x in xs)
        slopes = torch.autograd.grad(total, xs)
    return [y.detach() for y in ys], state(model), slopes


def in_jax(model, method):
    def total(xs, model):
        ys = []
        for x, at in zip(xs, STARTS, strict=True):
            y, model = model.apply(x, jax.numpy.array(at), method=method)
            ys.append(y)
        return sum((y * y).sum() for y in ys), (ys, model)

    slopes, (ys, model) = jax.jit(jax.grad(total, has_aux=True))([X * at for at in STARTS], model)
    return ys, state(model), slopes


def in_tensorflow(model, method, compiler=None):
    call = getattr(model, method)
    call = tf.function(call, jit_compile=compiler == "xla", autograph=False) if compiler else call
    xs = [tf.constant(X * at) for at in STARTS]
    with tf.GradientTape() as tape:
        tape.watch(xs)
        ys = [call(x, tf.constant(at, tf.int64)) for x, at in zip(xs, STARTS, strict=True)]
        total = sum(tf.reduce_sum(y * y) for y in ys)
    return ys, state(model), tape.gradient(total, xs, unconnected_gradients="zero")


def by_copies(spec, method, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(in_place, "_self_updates", lambda nodes: iter(()))
        return in_torch(lower(spec, "torch"), method)


def assert_same(found, expected):
    for ours, theirs in zip(found[0], expected[0], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
    for path, array in expected[1].items():
        np.testing.assert_allclose(found[1][path], array, rtol=1e-5, atol=1e-5)
    for ours, theirs in zip(found[2], expected[2], strict=False):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-2)


def way(name, run, *marks, **options):
    return pytest.param(name.partition("-")[0], run, options, id=name, marks=marks)


slow, promises = pytest.mark.slow, pytest.mark.promises
WAYS = [
    way("torch", in_torch),
    way("torch-no_grad", in_torch, promises, records=False),
    way("torch-aot_eager", in_torch, promises, compiler="aot_eager"),
    way("torch-inductor", in_torch, slow, compiler="inductor"),
    way("torch-inductor-no_grad", in_torch, slow, compiler="inductor", records=False),
    way("jax", in_jax, promises),
    way("tensorflow", in_tensorflow, promises),
    way("tensorflow-graph", in_tensorflow, promises, compiler="graph"),
    way("tensorflow-xla", in_tensorflow, slow, compiler="xla"),
]


@pytest.mark.parametrize(("backend", "run", "options"), WAYS)
def test_writing_in_place_changes_no_result(backend, run, options, monkeypatch):
    for spec, method in [*((Store(), method) for method in METHODS), (Holder(), "forward")]:
        expected = by_copies(spec, method, monkeypatch)
        assert_same(run(lower(spec, backend), method, **options), expected)


@pytest.mark.parametrize("method", ["forward", "write_then_read", "read_then_write"])
def test_pytorch_copies_nothing_where_no_gradient_is_recorded(method):
    model = lower(Store(), "torch").requires_grad_(False)
    with torch.profiler.profile() as profile:
        getattr(model, method)(torch.tensor(X), torch.tensor(1))
    names = {event.name for event in profile.events()}
    assert "aten::copy_" in names and not names & {"aten::clone", "aten::cat", "aten::where"}


def test_jax_writes_into_a_donated_buffer():
    model, at = lower(Store(), "jax"), tensor("jax", np.array(1))
    step = jax.jit(lambda model: model.apply(X, at)[1], donate_argnums=0)
    assert "scatter" in step.lower(model).as_text()
    model = step(model)
    address = model.rows.unsafe_buffer_pointer()
    assert step(model).rows.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("is_traced", [False, True])
def test_tensorflow_neither_writes_nor_reads_a_copy(is_traced):
    def address():
        return np.from_dlpack(model.rows.read_value()).ctypes.data

    model = lower(Store(), "tensorflow")
    call = tf.function(model.write_then_read) if is_traced else model.write_then_read
    call(X, np.array(1))
    before, held = address(), tf.zeros_like(model.rows) + 1  # which would take freed memory
    call(X, np.array(2))
    assert address() == before and held.shape == model.rows.shape
    old = model.rows.read_value()
    values = old.numpy()
    call(-X, np.array(2))
    assert address() != before and np.array_equal(old, values)


def test_pytorchs_checkpoint_is_refused_since_it_would_read_the_new_values():
    model, x = lower(Store(), "torch"), torch.tensor(X, requires_grad=True)
    y = torch.utils.checkpoint.checkpoint(model, x, torch.tensor(1), use_reentrant=False)
    with pytest.raises(SpecError, match="Keep this layer outside the checkpoint"):
        y.sum().backward()


@pytest.mark.promises
def test_an_exported_program_writes_wherever_it_is_told():
    model, other, x = lower(Store(), "torch"), lower(Store(), "torch"), torch.tensor(X)
    program = torch.export.export(model, (x, torch.tensor(0))).run_decompositions().module()
    for at in map(torch.tensor, STARTS):
        torch.testing.assert_close(program(x * at, at), other(x * at, at))


@pytest.mark.promises
def test_a_saved_model_writes_under_xla_too(tmp_path):
    model, other = lower(Store(), "tensorflow"), lower(Store(), "numpy")
    shapes = [tf.TensorSpec([2, None, 3]), tf.TensorSpec([], tf.int64)]
    model.serve = tf.function(lambda x, at: model(x, at), input_signature=shapes)
    tf.saved_model.save(model, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    for at in STARTS:
        found = tf.function(loaded.serve, jit_compile=True)(X * at, tf.constant(at, tf.int64))
        np.testing.assert_allclose(found, other(X * at, np.array(at)), atol=1e-4)


@pytest.mark.slow
def test_every_check_passes():
    assert check(Store()).ok


class Viewer(Layer):
    view: object = static()
    counts: Buffer = buffer("2 2", dtype=int, default=[[1, 2], [3, 4]])

    @shaped("int[1 2]")
    def forward(self, row):
        old = self.view(self.counts)
        self.counts.assign(ops.dynamic_update_slice(self.counts, row, 0))
        return old


@pytest.mark.parametrize("name", ["diag", "ceil", "floor", "round", "trunc"])
def test_a_write_does_not_reach_what_pytorch_gives_as_a_view(name):
    model = lower(Viewer(getattr(ops, name)), "torch")
    found = model([[7, 8]])
    assert found.tolist() == getattr(np, name)([[1, 2], [3, 4]]).tolist()
    assert state(model)["counts"].tolist() == [[7, 8], [3, 4]]


class Recorder(Layer):
    in_place: bool = static()
    last: Buffer = buffer("2", default=init.ones)

    @shaped("1")
    def forward(self, x):
        if self.training:
            old = self.last if self.in_place else ops.ones(2)
            self.last.assign(ops.dynamic_update_slice(old, x, 0))
        return x


class Watcher(Layer):
    recorder: Recorder

    @shaped("1")
    def forward(self, x):
        old, doubled = self.recorder.last, 2 * self.recorder.last
        self.recorder(x)
        return old, doubled, self.recorder.last


@pytest.mark.parametrize("in_place", [True, False])
def test_a_child_that_trains_alone_writes_between_its_parents_reads(in_place):
    model = lower(Watcher(Recorder(in_place)), "torch").eval()
    model.recorder.train()
    assert [y.tolist() for y in model([5.0])] == [[1, 1], [2, 2], [5, 1]]


@pytest.mark.promises
@pytest.mark.parametrize("in_place", [True, False])
def test_an_export_to_onnx_warns_that_it_keeps_no_state(in_place):
    pytest.importorskip("onnxscript")
    model = lower(Watcher(Recorder(in_place)), "torch").eval()
    model.recorder.train()
    with pytest.warns(ModelWarning, match="ONNX model keeps no state"):
        torch.onnx.export(model, (torch.ones(1),), verbose=False)


class Totals(Layer):
    sums: Buffer = buffer("3", default=init.constant(256))
    counts: Buffer = buffer("3", dtype=int, default=init.zeros)

    @shaped("2", "int[]")
    def forward(self, x, at):
        sums, counts = ops.copy(self.sums), ops.copy(self.counts)
        sums[at : at + 2] += x
        sums[at - 1] += x[0]
        counts[at : at + 2] += 1
        self.sums.assign(sums)
        self.counts.assign(counts)
        return x


@each_framework
def test_a_running_sum_in_a_slice_keeps_its_small_steps(backend):
    model = lower(Totals(), backend, dtype="bfloat16")
    for _ in range(2):
        _, model = run_training(model, np.array([0.25, 0.5]), np.array(1))
    assert state(model)["sums"].tolist() == [256.5, 256.5, 257]
    assert state(model)["counts"].tolist() == [0, 2, 2]
