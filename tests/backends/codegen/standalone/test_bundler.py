import ast
import importlib.util
import runpy
import subprocess
import sys

import numpy as np
import pytest
from catalogue import HARD, SPECS
from frameworks import each_framework, run, run_training
from isolation import run_without_isolayer
from shipped import SHIPPED, expected_of, values_of

from isolayer.backends import lower, wrap
from isolayer.backends.codegen.files import print_file
from isolayer.backends.codegen.standalone.bundler import bundle
from isolayer.backends.registry import find_backend
from isolayer.cli import main
from isolayer.layers import Dense, Sequential
from isolayer.spec import SpecError
from isolayer.spec.tracing.tracer import trace

NEVER_GENERATED = {"after_top_k", "kernel", "with_kernels", "move", "to_numpy", "trainable_filter"}


def standalone(specs, backend, folder):
    programs = {name: trace(spec, for_kernels=False) for name, spec in specs.items()}
    file = print_file(programs, find_backend(backend).dialect, standalone=True)
    (folder / "made.py").write_text(file.source)
    return folder / "made.py"


def imported(path):
    """As people load a file by its path, with no entry in `sys.modules`."""
    found = importlib.util.spec_from_file_location(path.stem, path)
    found.loader.exec_module(module := importlib.util.module_from_spec(found))
    return module


@each_framework
def test_the_whole_runtime_needs_only_its_framework_and_numpy(backend, tmp_path):
    runtime = find_backend(backend).runtime
    code = "\n".join(f"used = iso.{name}" for name in {*runtime.__all__} - NEVER_GENERATED)
    source = "\n\n\n".join([*bundle(code, [], {"iso": runtime.__name__}, ["used"]), code])
    packages = {
        (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    assert packages - sys.stdlib_module_names == {backend, "numpy"}
    (file := tmp_path / "whole.py").write_text(source)
    lint = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=F", file]
    done = subprocess.run(lint, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert {*vars(imported(file).iso)} == {*runtime.__all__} - NEVER_GENERATED


@each_framework
def test_a_file_holds_only_what_its_models_reach(backend, tmp_path):
    tree = ast.parse(standalone({"Model": Dense(4, 2)}, backend, tmp_path).read_text())
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    read = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    assert defined - read == {"Model"}
    assert not defined & {"attention", "batch_norm", "conv", "nearest", "scan"}


@each_framework
def test_a_model_may_have_the_name_of_a_part_of_the_runtime(backend, tmp_path):
    specs = dict.fromkeys(
        ["Module", "Setup", "Path", "Any", "SpecError"], Sequential([Dense(2, 1)])
    )
    made, expected = imported(standalone(specs, backend, tmp_path)), lower(specs["Any"], "numpy")
    for name in specs:
        np.testing.assert_allclose(run(getattr(made, name)(), [1, 2]), expected([1, 2]), 1e-6)
    with pytest.raises(Exception, match="should have shape"):
        made.Any()([1, 2, 3])
    with pytest.raises(Exception, match="Use one of: auto, off"):
        made.Any(kernels="require")


def test_wrap_says_why_it_cannot_take_one(tmp_path):
    made = imported(standalone({"Net": Dense(2, 1)}, "jax", tmp_path))
    with pytest.raises(SpecError, match="without --standalone"):
        wrap(made.Net(), "nnx")


@pytest.mark.slow
@each_framework
@pytest.mark.parametrize("name", [*SPECS, *HARD])
def test_each_ready_made_layer(backend, name, tmp_path):
    (tmp_path / "specs.py").write_text(
        f"import catalogue\nmodel = catalogue.{'HARD' if name in HARD else 'SPECS'}[{name!r}]"
        + "[0]" * (name in SPECS)
    )
    assert main(["build", str(tmp_path / "specs.py"), "--standalone", "--backend", backend]) == 0
    model = runpy.run_path(str(tmp_path / f"specs_{backend}.py"))["Model"](random="portable")
    spec, shape = SPECS.get(name) or (HARD[name], None)
    usual = lower(spec, backend, random="portable")
    assert repr(model).count("\n") == repr(usual).count("\n")
    if shape:
        x = np.random.default_rng(0).normal(size=(3, *shape))
        x = (x > 0).astype(int) if name == "Embedding" else x
        got, expected = run_training(model, x)[0], run_training(usual, x)[0]
        for pair in zip(*([y] if hasattr(y, "shape") else y for y in (got, expected)), strict=True):
            np.testing.assert_allclose(*pair, 1e-5, 1e-6)


# Each gives `model` the values, keeps its outputs, and takes steps along the gradient of `loss`.
SCRIPTS = {
    "torch": """
import torch
model.load_state_dict({path: torch.tensor(array) for path, array in values.items()})
y = getattr(model, method)(x).detach().numpy()
optimizer, losses = torch.optim.SGD(model.parameters(), 1e-4), []
for _ in range(2):
    optimizer.zero_grad()
    losses.append((getattr(model, method)(x) ** 2).mean())
    losses[-1].backward()
    optimizer.step()
assert getattr(cls(dtype="bfloat16"), method)(x).dtype == torch.bfloat16
""",
    "jax": """
import jax
model = model.bind({path: values[path] for path in model.params()})
y, losses = jax.jit(getattr(type(model), method))(model, x), []
step = jax.jit(jax.value_and_grad(lambda p: (getattr(model.bind(p), method)(x) ** 2).mean()))
params = model.params()
for _ in range(2):
    loss, slopes = step(params)
    params, losses = {k: p - 1e-4 * slopes[k] for k, p in params.items()}, [*losses, loss]
""",
    "tensorflow": """
import functools, tensorflow as tf
for path, array in values.items():
    step = lambda holder, key: holder[int(key)] if key.isdigit() else getattr(holder, key)
    functools.reduce(step, path.split("."), model).assign(array)
y, losses = getattr(model, method)(x), []
for _ in range(2):
    with tf.GradientTape() as tape:
        losses.append(tf.reduce_mean(getattr(model, method)(x) ** 2))
    variables = model.trainable_variables
    for variable, slope in zip(variables, tape.gradient(losses[-1], variables)):
        variable.assign_sub(1e-4 * slope)
""",
}


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        pytest.param(
            backend, name, marks=[pytest.mark.slow] * ((backend, name) != ("torch", "Flow"))
        )
        for backend in SCRIPTS
        for name in SHIPPED
    ],
)
def test_it_runs_and_trains_without_isolayer(backend, name, tmp_path):
    (tmp_path / "net.py").write_text(f"import shipped\nmodel = shipped.SHIPPED[{name!r}][0]")
    assert main(["build", str(tmp_path / "net.py"), "--standalone"]) == 0
    np.savez(tmp_path / "given.npz", x=SHIPPED[name][2], **values_of(name))
    start = f"""
import numpy as np
from net_{backend} import Model as cls
values, model, method = dict(np.load("given.npz")), cls(), {SHIPPED[name][1]!r}
x = values.pop("x")
"""
    end = "assert losses[1] < losses[0], losses\nnp.save('y.npy', y)"
    run_without_isolayer(start + SCRIPTS[backend] + end, backend, tmp_path)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), expected_of(name), 0, 1e-4)
