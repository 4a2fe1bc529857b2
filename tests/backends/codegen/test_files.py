import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import specimens
from frameworks import each_backend, each_framework, run

from isolayer.backends import lower
from isolayer.backends.codegen.files import print_file
from isolayer.backends.registry import find_backend
from isolayer.conformance.cases.trials import as_layer
from isolayer.layers import Sequential
from isolayer.spec import Buffer, Layer, SpecError, buffer, ops, shaped
from isolayer.spec.tracing.tracer import trace


def source(spec, backend="torch"):
    return print_file({"Model": trace(spec)}, find_backend(backend).dialect).source


def body(spec):
    """The last method, after its check of the input."""
    return [line.strip() for line in source(spec).rpartition("iso.accept")[2].splitlines()[1:]]


@each_framework
def test_generated_code_passes_a_linter(backend, tmp_path):
    specs = [
        specimens.Classifier(4),
        specimens.Offset(),
        specimens.shared_centre(),
        specimens.Counter(),
        specimens.sparse_network(),
    ]
    for index, spec in enumerate(specs):
        (tmp_path / f"model_{index}.py").write_text(source(spec, backend))
    options = ["--isolated", "--select=E,W,F", "--line-length=100", "--no-cache"]
    done = subprocess.run(
        [sys.executable, "-m", "ruff", "check", *options, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


def test_it_keeps_the_specs_names_and_nests_the_rest():
    def function(x):
        unused = ops.exp(x)  # noqa: F841
        centred = x - ops.mean(x, axis=-1, keepdims=True)
        return -((centred + 1) * 2) / x.shape[-1]

    assert body(as_layer(function, "... n")) == [
        "centred = a - a.mean(dim=-1, keepdim=True)",
        "return -((centred + 1) * 2) / a.shape[-1]",
    ]


@each_backend
def test_a_name_is_not_reused_while_its_value_is_needed(backend):
    def function(x):
        terms = []
        for power in (1, 2, 3):
            math = torch = x**power  # also the names of imports
            terms.append(math + torch)
        return terms[0] * terms[1] - terms[2]

    assert run(lower(as_layer(function, "n"), backend), [2.0]) == 4 * 8 - 16


def test_a_long_chain_is_cut_into_readable_lines():
    def function(x):
        return sum(x * index for index in range(400))

    assert max(map(len, source(as_layer(function, "n")).splitlines())) <= 100
    assert run(lower(as_layer(function, "n"), "torch"), [1.0]) == 79_800


HOSTILE = '"""\'\\\n\r\x000\x00 {x} é\u2028"); raise SystemExit #"'


@each_framework
def test_text_from_a_spec_stays_text(backend):
    class Wordy(Layer):
        __doc__ = HOSTILE
        note: str
        parts: dict
        größe: Buffer = buffer("", default=2.0)

        @shaped("n")
        def forward(self, x):
            ops.require(x.shape[0] > 1, HOSTILE)
            return self.parts[HOSTILE](x * self.größe)

        forward.__doc__ = HOSTILE

    model = lower(Wordy(HOSTILE, {HOSTILE: Sequential([])}), backend)
    assert model.note == HOSTILE
    assert type(model).__doc__.split() == HOSTILE.split()
    assert run(model, [1, 2]).tolist() == [2, 4]
    with pytest.raises(SpecError) as raised:
        model([1.0])
    assert HOSTILE in str(raised.value)


def test_a_backend_may_bring_its_own_spellings():
    program = trace(as_layer(ops.relu, "n"))
    dialect = dataclasses.replace(find_backend("jax").dialect, backend="other")
    with pytest.raises(SpecError, match=r"the op relu has no spelling for 'other'"):
        print_file({"Model": program}, dialect)
    dialect = dataclasses.replace(dialect, spellings={"relu": "jnp.maximum(x, 0)"})
    assert "return jnp.maximum(a, 0)" in print_file({"Model": program}, dialect).source


@each_framework
def test_constants_of_every_kind(backend):
    def function(x):
        return (
            x + np.array([np.inf, 1]),
            x * np.int8([1, -2]),
            ops.sum(np.ones((0, 2)), 0) - np.float32(0.5),
        )

    found = run(lower(as_layer(function, "2"), backend), [1, 1])
    assert [y.tolist() for y in found] == [[np.inf, 2], [1, -2], [-0.5, -0.5]]


@pytest.mark.parametrize(
    "spelling",
    [
        "(lambda x, y=y: x * y)(x + x)",
        "torch.stack([x * y for x in (x / 2, 3 * x / 2)]).sum(0)",
        "x * y * int(f'{y.shape[0]}')",
    ],
)
def test_a_spelling_may_have_scopes_and_f_strings(spelling):
    @ops.primitive(torch=spelling)
    def doubled(x, y):
        return 2 * x * y

    class Scale(Layer):
        scale: Buffer = buffer("2", default=[3, 4])

        @shaped("3")
        def forward(self, x):
            parts = x[:1], x[:2]  # both wish for one name
            return doubled(self.scale, parts[1]) + ops.sum(parts[0] * parts[0])

    model = lower(Scale(), "torch")
    assert [run(model, [1, 2, 3]).tolist() for _ in range(2)] == [[7, 17]] * 2
