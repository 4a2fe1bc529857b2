"""Files that a release built give that release's numbers with today's runtime."""

import ast
import functools
import importlib
import inspect
from unittest import mock

import numpy as np
import pytest

from isolayer.backends import state
from isolayer.backends.runtime.dispatch import Dispatcher
from isolayer.spec import SpecError

from . import measuring
from .measuring import FRAMEWORKS, MODES, assert_same, runtime_of
from .releases import RELEASES, each_release

each_framework = pytest.mark.parametrize("backend", FRAMEWORKS)
CASES = [(release, case) for release in RELEASES for case in release.cases]
# No call of a model reaches these, so each has a test of its own below.
TESTED_APART = {"Layers", "move", "refuse", "to_numpy", "trainable_filter"}


def each_case(pairs):
    return pytest.mark.parametrize(
        ("release", "case"), pairs, ids=[f"{release.name}-{c['class']}" for release, c in pairs]
    )


class Watched:
    """Stands for a module, and notes the names that running code takes from it."""

    def __init__(self, module, used):
        self._module, self._used = module, used

    def __getattr__(self, name):
        self._used.add(name)
        return getattr(self._module, name)


@functools.cache
def plain_run(release, backend, class_name):
    """A case's numbers with no kernels, and the names of `iso` and `init` that it used."""
    module, used = release.built(backend), set()
    [case] = [case for case in release.cases if case["class"] == class_name]
    watched = {name: Watched(getattr(module, name), used) for name in ("iso", "init")}
    with mock.patch.multiple(module, **watched):
        return run(release, backend, case, "off"), used


def run(release, backend, case, kernels):
    found, x = {}, release.numbers(case["class"])["x"]
    for mode in case["modes"]:
        with measuring.with_float64(backend, case):
            model = measuring.built_model(release.built(backend), case, kernels)
            found |= measuring.prefixed(mode, measuring.step(backend, model, x, MODES[mode]))
    return found


def assert_as_released(found, release, case):
    expected = release.numbers(case["class"])
    del expected["x"]
    assert_same(found, expected, case["dtype"])
    for name, array in expected.items():
        assert array.dtype.kind != "f" or found[name].dtype == array.dtype, name


def used_on_import(node):
    """Base classes, decorators and whatever else stands outside the bodies of functions."""
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "iso":
        yield node.attr
    is_function = isinstance(node, ast.FunctionDef)
    for part in node.decorator_list if is_function else ast.iter_child_nodes(node):
        yield from used_on_import(part)


@each_case(CASES)
@each_framework
def test_outputs_gradients_and_state_are_the_releases(release, case, backend):
    assert_as_released(plain_run(release, backend, case["class"])[0], release, case)


@each_case([(release, case) for release, case in CASES if case["kernel"]])
@each_framework
def test_a_kernel_runs_and_gives_the_releases_numbers(release, case, backend):
    release.built(backend)
    kernel = case["kernel"]
    pytest.importorskip({"require": "numba", "interpret": "triton"}[kernel["kernels"]])
    real = Dispatcher.run_on_host
    with mock.patch.object(Dispatcher, "run_on_host", autospec=True, side_effect=real) as host:
        found = run(release, backend, case, kernel["kernels"])
    assert_as_released(found, release, case)
    signature = inspect.signature(real)
    calls = [signature.bind(*call.args, **call.kwargs).arguments for call in host.call_args_list]
    ran = {
        (call["self"].kernel.name, "backward" if call["backward"] else "forward") for call in calls
    }
    assert ran == {(kernel["name"], each) for each in kernel["passes"]}


@each_release
@each_framework
def test_the_cases_execute_every_released_name(release, backend):
    used = {*used_on_import(ast.parse(inspect.getsource(release.built(backend))))}
    for case in release.cases:
        used |= plain_run(release, backend, case["class"])[1]
    released = [
        *release.surface[f"isolayer.backends.{backend}.runtime"],
        *release.surface["isolayer.spec.init"],
    ]
    assert {name for name in released if name.isidentifier()} - used - TESTED_APART == set()


@each_release
@each_framework
def test_the_cases_run_every_released_kernel(release, backend):
    source = (release.folder / f"{release.name}_{backend}.py").read_text()
    named = {
        node.args[0].value
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "iso.with_kernels"
    }
    assert named == {case["kernel"]["name"] for case in release.cases if case["kernel"]}
    assert named >= {"keep_top_k", "masked_product", "nearest_indices", "spline", "top_k_product"}


@each_release
@each_framework
def test_bad_calls_are_still_refused(release, backend):
    module = release.built(backend)
    model = module.AssortedNet()
    with pytest.raises(SpecError, match="other is needed here"):
        model.paired(np.ones((2, 4)))
    with pytest.raises(SpecError, match="x needs two times"):
        model(np.ones((2, 1, 4)))
    with pytest.raises(SpecError, match="other"):
        model.paired(np.ones((2, 4)), np.ones((3, 4)))
    with pytest.raises(SpecError, match="count"):
        module.DrawnNet().sample(-1)


@each_release
@each_framework
def test_the_frameworks_own_generator_gives_the_same_distributions(release, backend):
    model, x = release.built(backend).DrawnNet(), np.ones((4000, 3), "float32")
    draws = [*map(runtime_of(backend).to_numpy, measuring.called(backend, model, x, True)[0])]
    # Dropout, uniform, normal, integers below 10, and 1 + Bernoulli. The slack is over 6 sigma.
    means, deviations = [1, 0.5, 0, 4.5, 1.25], [0.577, 0.289, 1, 2.872, 0.433]
    for draw, mean, deviation in zip(draws, means, deviations, strict=True):
        assert (draw.mean(), draw.std()) == pytest.approx((mean, deviation), abs=deviation / 10)


@each_release
@each_framework
def test_move_and_to_numpy_keep_the_values(release, backend):
    model, iso = release.built(backend).StatefulNet(), runtime_of(backend)
    device = importlib.import_module("jax").devices("cpu")[0] if backend == "jax" else "cpu"
    moved = iso.move(model, device)
    assert_same(state(moved), release.numbers("new/state"))
    offset = iso.to_numpy(moved.offset)
    assert type(offset) is np.ndarray
    assert (offset.dtype, offset.tolist()) == (np.float32, [0.5, -1, 2])


@each_release
@each_framework
def test_the_annotation_of_children_is_a_type(release, backend):
    assert release.built(backend).iso.Layers | None


@each_release
def test_jax_still_tells_trainables_from_buffers(release):
    module = release.built("jax")
    import jax

    model = module.StatefulNet()
    flags = module.iso.trainable_filter(model)
    assert flags.body.layers[2].weight
    assert not flags.offset
    assert sum(jax.tree.leaves(flags)) == len(model.params())
    slopes = jax.grad(lambda model: model(np.ones((2, 3))).sum(), allow_int=True)
    with pytest.raises(SpecError, match="is a buffer"):
        jax.eval_shape(slopes, model)


@each_release
def test_a_plain_call_on_jax_assigns_nothing(release):
    model, x = release.built("jax").DrawnNet(random="portable"), np.ones((4, 3), "float32")
    import jax

    first, second = jax.jit(lambda model: (model(x)[1], model(x)[1]))(model)
    np.testing.assert_array_equal(first, second)


@each_release
def test_tensorflow_still_traces_with_an_unknown_batch(release):
    model = release.built("tensorflow").StatefulNet(seed=1, random="portable")
    import tensorflow as tf

    train = tf.function(
        lambda x: model(x, training=True), input_signature=[tf.TensorSpec([None, 3])]
    )
    numbers = release.numbers("StatefulNet")
    assert_same({"y": train(numbers["x"]).numpy()}, {"y": numbers["training/output/0"]})
    with pytest.raises(tf.errors.InvalidArgumentError, match="no variance"):
        train(numbers["x"][:1])
