"""Each layer takes what PyTorch does to any module: alone, and inside a hand-written one."""

import copy
import io
import pickle

import pytest
import torch
from catalogue import HOST, SPECS, input_of, model_of
from torch import func, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from isolayer.backends import lower
from isolayer.conformance.cases.trials import as_layer
from isolayer.spec import ops


class Host(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(options.get("seed", 0))
        self.own = nn.Linear(4, 4)
        self.parts = nn.ModuleDict({name: model_of(name, "torch", **options) for name in SPECS})

    def forward(self, x):
        mixed, outputs = self.own(x), []
        for name, part in self.parts.items():
            given = (x > 0).long() if name == "Embedding" else x if name == "TopK" else mixed
            outputs.append(part(given.reshape(x.shape[0], *SPECS[name][1])).flatten(1))
        return torch.cat(outputs, 1)


IN_HOST = pytest.param(HOST, marks=pytest.mark.promises)
each_subject = pytest.mark.parametrize("name", [IN_HOST, *SPECS])
# Compiling takes seconds, and the host holds every layer.
each_to_compile = pytest.mark.parametrize(
    "name", [IN_HOST, *(pytest.param(name, marks=pytest.mark.slow) for name in SPECS)]
)


def make(name, **options):
    return Host(**options) if name == HOST else model_of(name, "torch", **options)


def tensor_for(name, dtype=torch.float32, **options):
    x = torch.from_numpy(input_of(name, **options))
    return x.to(dtype).requires_grad_() if x.is_floating_point() else x


def loss_of(y):
    return y.sin().sum()


def step(model, x, call=None):
    """The output, every gradient, and the buffers afterwards."""
    torch.manual_seed(0)
    y = (model if call is None else call)(x)
    varied = [*model.parameters(), *[x] * x.requires_grad]
    return y, torch.autograd.grad(loss_of(y), varied), dict(model.named_buffers())


def assert_near(got, expected, dtype):
    """Rounding errors are in proportion to an array's largest entry."""
    for a, b in zip(got, expected, strict=True):
        limit = 12 * max(torch.finfo(dtype).eps, 2e-7) * max(b.abs().max().item(), 1)
        assert_close(a.float(), b, rtol=0, atol=limit)


@each_subject
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("method", ["half", "bfloat16", "double"])
def test_a_cast(name, method, training):
    model, wide = (make(name, random="portable").train(training) for _ in range(2))
    kinds = {key: x.dtype for key, x in model.state_dict().items()}
    dtype = getattr(torch, method)
    assert getattr(model, method)() is model
    running = [key for key in kinds if key.rpartition(".")[2] in ("mean", "var", "level")]
    assert {key: x.dtype for key, x in model.state_dict().items()} == {
        key: dtype if kind.is_floating_point else kind for key, kind in kinds.items()
    } | dict.fromkeys(running, torch.promote_types(dtype, torch.float32))
    x = tensor_for(name, dtype)
    y, gradients, _ = step(model, x)
    assert {y.dtype, *(g.dtype for g in gradients)} == {dtype}
    assert all(g.isfinite().all() for g in gradients)
    assert_near([y], [wide(x.float() if x.is_floating_point() else x)], dtype)


@each_subject
@pytest.mark.parametrize("training", [False, True])
def test_autocast(name, training):
    model, plain = (make(name, random="portable").train(training) for _ in range(2))
    x = tensor_for(name)
    with torch.autocast("cpu", torch.bfloat16):
        y, gradients, buffers = step(model, x)
    expected, _, expected_buffers = step(plain, x)
    assert_near([y], [expected], torch.bfloat16)
    assert all(g.dtype == torch.float32 and g.isfinite().all() for g in gradients)
    assert_close(buffers, expected_buffers, rtol=0.02, atol=0.02)
    if name in ("Dense", "Conv", "MultiHeadAttention", "MLP"):
        assert y.dtype == torch.bfloat16  # as from their peers in torch.nn


@pytest.mark.parametrize("is_narrow", [False, True])
def test_autocast_with_a_norm_whose_scale_is_computed(is_narrow):
    def norms(x, matrix):
        row = matrix[0]
        x, scale = x @ matrix if is_narrow else x, row @ matrix
        return (
            ops.layer_norm(x, scale, row),
            ops.group_norm(x, 1, scale, row),
            ops.batch_norm(x, row, row, scale, row)[0],
            ops.standardize(x, row, row, scale, row),
        )

    model = lower(as_layer(norms, "batch 3", "3 3"), "torch")
    x, matrix = torch.tensor([[0.0, 1, 4], [3, -2, 1]]), torch.eye(3, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        found = model(x, matrix + 0.25)
    sum(y.sum() for y in found).backward()
    assert_near(found, model(x, matrix + 0.25), torch.bfloat16)


@each_subject
def test_meta_then_to_empty_then_load_state_dict(name):
    source, model, x = make(name), make(name, seed=1).to("meta"), tensor_for(name)
    shadow = model(x.to("meta"))
    assert shadow.is_meta
    assert shadow.shape == make(name)(x).shape
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    file.seek(0)
    model.to_empty(device="cpu").load_state_dict(torch.load(file, weights_only=True))
    assert_close(step(model, x), step(source, x), rtol=0, atol=0)


@each_subject
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_equal_and_independent(name, clone):
    model, x = make(name, random="portable"), tensor_for(name)
    step(model, x)
    twin = clone(model)
    assert_close(step(twin, x), step(model, x), rtol=0, atol=0)
    addresses = [{t.data_ptr() for t in (*m.parameters(), *m.buffers())} for m in (model, twin)]
    assert not set.intersection(*addresses)


@each_subject
def test_hooks_see_every_layer_and_can_change_it(name):
    model, x, seen = make(name).eval(), tensor_for(name), set()
    expected = model(x)
    layers = {m for m in model.modules() if not isinstance(m, nn.ModuleList | nn.ModuleDict)}
    for layer in layers:
        layer.register_forward_pre_hook(lambda m, *_: seen.add((m, "before")))
        layer.register_full_backward_hook(lambda m, *_: seen.add((m, "backward")))
    model.register_forward_hook(lambda m, inputs, y: 2 * y)
    assert_close(step(model, x)[0], 2 * expected)
    assert seen == {(layer, moment) for layer in layers for moment in ("before", "backward")}


@each_subject
def test_activation_checkpointing(name):
    model, plain, x = make(name), make(name), tensor_for(name)
    for gate in (m for m in (*model.modules(), *plain.modules()) if hasattr(m, "level")):
        gate.eval()  # as with any module, a second pass would read what the first has assigned
    got = step(model, x, lambda x: checkpoint(model, x, use_reentrant=False))
    assert_close(got[:2], step(plain, x)[:2], rtol=0, atol=0)


@each_subject
def test_functional_call_and_grad(name):
    model, other, x = make(name), make(name, seed=1), tensor_for(name)
    before = copy.deepcopy(model.state_dict())
    params, buffers = dict(other.named_parameters()), copy.deepcopy(dict(other.named_buffers()))

    def loss(params, buffers):
        return loss_of(func.functional_call(model, (params, buffers), (x,)))

    torch.manual_seed(0)
    got = func.grad(loss)(params, buffers)
    _, gradients, expected_buffers = step(other, x)
    assert_close(list(got.values()), gradients[: len(params)], rtol=1e-4, atol=1e-4)
    assert_close(buffers, expected_buffers)
    assert_close(model.state_dict(), before)


@each_subject
def test_vmap_over_inputs_and_over_models(name):
    models = [make(name, seed=seed).eval() for seed in (0, 1)]
    xs = torch.stack([tensor_for(name, seed=seed) for seed in (0, 1)])
    assert_close(func.vmap(models[0])(xs), torch.stack([models[0](x) for x in xs]))
    stacked = func.stack_module_state(models)
    got = func.vmap(lambda arrays, x: func.functional_call(models[0], arrays, (x,)))(stacked, xs)
    assert_close(got, torch.stack([model(x) for model, x in zip(models, xs, strict=True)]))


@each_subject
def test_forward_mode_and_double_backward_match_finite_differences(name):
    model, x = make(name).double().eval(), tensor_for(name, torch.float64)
    point = {**dict(model.named_parameters()), **({"": x} if x.is_floating_point() else {})}
    torch.manual_seed(0)
    direction = {key: torch.randn_like(value) for key, value in point.items()}

    def loss(point):
        params = {key: value for key, value in point.items() if key}
        return loss_of(func.functional_call(model, params, (point.get("", x),)))

    def slope(point):
        gradients = torch.autograd.grad(loss(point), [*point.values()], create_graph=True)
        return sum((g * d).sum() for g, d in zip(gradients, direction.values(), strict=True))

    ends = [{key: point[key] + h * direction[key] for key in point} for h in (1e-6, -1e-6)]
    first, second = ((f(ends[0]) - f(ends[1])) / 2e-6 for f in (loss, slope))
    assert_close(func.jvp(loss, (point,), (direction,))[1], first, rtol=1e-6, atol=1e-6)
    curvature = torch.autograd.grad(slope(point), [*point.values()])
    got = sum((g * d).sum() for g, d in zip(curvature, direction.values(), strict=True))
    assert_close(got, second, rtol=1e-6, atol=1e-6)


@each_to_compile
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_compile_with_a_changing_batch(name, compiler):
    assert_compiles_once_for_any_batch(name, compiler)


@pytest.mark.slow
def test_inductor_on_a_model_of_every_layer():
    assert_compiles_once_for_any_batch(HOST, "inductor")


def assert_compiles_once_for_any_batch(name, compiler):
    torch.compiler.reset()
    model, plain = (make(name, random="portable") for _ in range(2))
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    for batch, stance in ((3, "default"), (5, "fail_on_recompile")):
        x = tensor_for(name, batch=batch)
        torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance(stance):
            got = step(model, x, compiled)
        assert_close(got, step(plain, x), rtol=1e-4, atol=1e-4)


@each_to_compile
def test_export(name):
    model = make(name).eval()
    shapes = [{0: torch.export.Dim("batch", min=2)}]
    program = torch.export.export(model, (tensor_for(name),), dynamic_shapes=shapes)
    assert not any("isolayer" in str(node.target) for node in program.graph.nodes)
    x = tensor_for(name, batch=5)
    assert_close(program.module()(x), model(x))
