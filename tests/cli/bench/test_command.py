import json
import os
import re
import shlex
from pathlib import Path

import pytest
from frameworks import each_framework
from installed import needs, needs_a_framework

from isolayer.backends.registry import Backend
from isolayer.cli import main
from isolayer.cli.bench import command

ROOT = Path(__file__).parents[3]
SPECS = """
from isolayer import layers, ops
print("loading")
top = layers.TopK(k=8)
dense = layers.Dense(4, 2)
@ops.kernel
def double(x):
    return 2 * x
double.triton(lambda x, y: None)
doubled = layers.Sequential([double])
"""
# `lower` is patched in the process that times, which shows too that it runs the file itself.
CRASHING = """
import os, sys
from isolayer import layers
first, fatal, last = layers.Dense(4, 2), layers.Dense(3, 2), layers.Dense(2, 2)
worker, calls = sys.modules["__main__"], []
if getattr(worker.__spec__, "name", "") == "isolayer.cli.bench.worker":
    def lower(spec, *given, real=worker.lower, **options):
        calls.append(spec)
        if spec is fatal and first in calls:
            print("[bold]last words :smile:", flush=True)
            os._exit(9)
        if spec is last and calls.count(last) == 1:
            raise MemoryError("no room")
        return real(spec, *given, **options)
    worker.lower = lower
"""
BROKEN_KERNEL = """
import sys, warnings
from isolayer import layers
top = layers.TopK(k=8)
if getattr(sys.modules["__main__"].__spec__, "name", "") == "isolayer.cli.bench.worker":
    warnings.simplefilter("ignore")
    sys.modules["isolayer.kernels.keep_top_k.cpu"] = None
"""


@pytest.fixture
def bench(tmp_path, capsys, monkeypatch):
    """Gives the exit code, what was printed, and the JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # other tests share the cores

    def run(source, flags):
        Path("models.py").write_text(source)
        code = main(["bench", "models.py", "--seconds=0", "--json=out.json", *flags.split()])
        written = json.loads(Path("out.json").read_text()) if Path("out.json").exists() else None
        return code, capsys.readouterr(), written

    return run


def test_the_table_and_the_json(bench):
    needs("torch", "numba")
    code, (out, _), written = bench(SPECS, "--backend torch --size ...=3,50")
    assert (code, "loading" in out) == (0, False)
    top, dense, doubled = out.split("\n\n")[1:]
    assert top.startswith("Top.forward(x=float[3, 50])\n")
    time, size = r" +[\d.]+ ±[\d.]+", r" +([\d.]+|-)"
    assert re.search(rf"torch +eager +fwd\+bwd{time}{time} +[\d.]+{size}{size}", top)
    assert "It has no kernels, so it is timed once." in dense
    assert "[1] double has no CPU kernel" in doubled

    assert (written["version"], [*written["backends"]]) == (1, ["torch"])
    assert [(x["spec"], x["backward"], bool(x["with_kernels"])) for x in written["rows"]] == [
        (name, backward, name != "Dense")
        for name in ("Top", "Dense", "Doubled")
        for backward in (False, True)
    ]
    row = written["rows"][0]
    assert (row["arguments"], row["kernels"]) == ({"x": [3, 50]}, ["keep_top_k"])
    assert row["speed_up"] == row["plain"]["median_ms"] / row["with_kernels"]["median_ms"]


@pytest.mark.slow
def test_a_crash_or_an_error_costs_one_row(bench):
    code, (out, _), written = bench(CRASHING, "--backend jax --size ...=2")
    assert code == 2
    assert [bool(row["plain"]) for row in written["rows"]] == [True, True, False, True, False, True]
    assert "its process ended with code 9\n" in out
    assert "[bold]last words :smile:" in out
    assert "MemoryError: no room" in out


@pytest.mark.promises
def test_every_row_in_which_a_kernel_fell_back_says_so(bench):
    needs("numba")
    code, (out, _), written = bench(BROKEN_KERNEL, "--backend jax --size ...=64,256")
    assert code == 0
    assert "[1] KernelWarning: The plain form replaces the keep_top_k kernel" in out
    assert [len(row["notes"]) for row in written["rows"]] == [1, 1]


@pytest.mark.slow
def test_a_process_that_cannot_start_fails_every_row(bench):
    source = BROKEN_KERNEL + "    raise OSError('not here')"
    code, _, written = bench(source, "--backend jax")
    assert (code, ["not here" in row["error"] for row in written["rows"]]) == (2, [True, True])


@pytest.mark.slow
@each_framework
def test_both_ways_to_run_in_another_dtype(backend, bench):
    flags = "--layer top --size ...=4,32 --eager --compiled --dtype float64"
    code, (out, _), written = bench(SPECS, f"--backend {backend} --kernels require {flags}")
    compiler = {"torch": "torch.compile", "jax": "jax.jit", "tensorflow": "tf.function"}[backend]
    assert code == 0, out
    assert [row["execution"] for row in written["rows"]] == ["eager"] * 2 + [compiler] * 2


@pytest.mark.slow
@each_framework
def test_the_memory_of_a_call_is_at_least_its_result(backend, bench):
    source = "from isolayer import layers; wide = layers.Dense(4, 1000)"
    _, _, written = bench(source, f"--backend {backend} --size ...=2000")
    peak = written["rows"][0]["plain"]["peak_bytes"]
    assert peak is None or 7.5e6 < peak < 25e6


@pytest.mark.slow
def test_the_commands_in_the_manual(monkeypatch):
    needs("torch", "jax")
    monkeypatch.chdir(ROOT)
    lines = re.findall(r"^\$ isolayer (.*)", (ROOT / "docs/bench.md").read_text("utf-8"), re.M)
    assert {main([*shlex.split(line), "--seconds=0"]) for line in lines} == {0}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size time=3", "names 'time', which nothing that is timed has. Use one of: '...'."),
        ("--size ...=4,4", "Top.forward: no sizes were found that meet its limits: "),
        ("--size batch=0", "--size batch=0 is not valid"),
        ("--size batch=2,3", "is not valid"),
        ("--size batch=many", "is not valid"),
        ("--size ...", "is not valid"),
        ("--size batch=2 --size batch=3", "names batch twice"),
        ("--method sample", "Use one of: 'forward'."),
        ("--layer other", "Use one of: Top, Dense, Doubled."),
        ("--dtype int8", "Use one of: float16,"),
        ("--kernels on", "Use one of: auto,"),
        ("--seconds nan", "Give a number from 0 up"),
        ("--backend numpy", "is the reference"),
        ("--backend keras", "Time that framework instead"),
        ("--json missing/out.json", "Name a file in a folder that exists"),
        ("--json .", "Name a file in a folder that exists"),
    ],
)
def test_bad_input_is_refused_before_anything_is_timed(flags, message, bench, monkeypatch):
    needs_a_framework()
    monkeypatch.delattr(command, "timed")
    code, (_, err), written = bench(SPECS, flags)
    assert (code, written) == (2, None)
    assert message in err


def test_a_read_only_folder_is_refused(bench, monkeypatch):
    needs_a_framework()
    monkeypatch.setattr(os, "access", lambda *given: False)  # root may write anywhere
    assert "cannot write out.json: it is read-only" in bench(SPECS, "")[1].err


def test_with_no_framework_it_says_what_to_install(bench, monkeypatch):
    monkeypatch.setattr(Backend, "is_installed", False)
    assert "no framework is installed. Run, for example: pip" in bench(SPECS, "")[1].err
