"""What can be shown of `make gpu` without a GPU."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from installed import needs, needs_a_framework
from kernel_uses import assert_close

from isolayer.backends.runtime.first_use import _Trial
from isolayer.kernels.machinery.bound import Layout
from isolayer.kernels.machinery.forms import inputs_of
from isolayer.kernels.machinery.interpreter import interpret
from isolayer.kernels.machinery.schedule import schedule_of
from isolayer.kernels.machinery.tilings import TILINGS, Tiling
from isolayer.kernels.workloads import WORKLOADS, kernel_of, traced

ROOT = Path(__file__).parents[2]
# By path: with the checkout on the search path, `kernels` and `spec` would hide other packages.
runner, sweep = (
    SimpleNamespace(**runpy.run_path(ROOT / f"benchmarks/gpu/{name}.py"))
    for name in ("__main__", "sweep")
)


def make_gpu(*arguments, **environment):
    command = [sys.executable, "-m", "benchmarks.gpu", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"} | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_an_unknown_part_is_refused():
    done = make_gpu("kernel")
    assert (done.returncode, "Choose among: kernels" in done.stderr) == (2, True)


@pytest.mark.slow
def test_with_no_gpu_it_says_so_and_passes_nothing(tmp_path):
    needs_a_framework()
    done = make_gpu("--output", tmp_path)
    assert (done.returncode, "add --rehearse" in done.stderr) == (1, True)
    assert not [*tmp_path.iterdir()]


def test_a_part_that_runs_out_of_time_keeps_what_it_wrote(tmp_path):
    command = [sys.executable, "-c", "print('so far', flush=True); import time; time.sleep(600)"]
    assert runner._run(command, tmp_path / "log", "A card", seconds=3) == "RAN OUT OF TIME"
    assert (tmp_path / "log").read_text().startswith("A card\n\nso far\n")


@pytest.mark.slow
def test_a_rehearsal_of_the_sweep(tmp_path):
    needs("torch")
    done = make_gpu("sweep", "--rehearse", "--output", tmp_path)
    assert done.returncode == 0, (tmp_path / "sweep.txt").read_text()
    assert runpy.run_path(tmp_path / "tilings.py")["MEASURED_ON"] == "no GPU: a rehearsal"


def test_the_sweeps_table_differs_only_in_its_winners():
    exec(sweep.source_with({"spline": Tiling(64, 1)}, "A card"), table := {"__name__": "table"})
    assert table["TILINGS"] == TILINGS | {"spline": (64, 1)}
    assert table["MEASURED_ON"] == "A card"
    assert [*sweep.BLOCKS] == [*TILINGS]


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_any_block_that_may_win_gives_the_same_results(name, monkeypatch):
    kernel = kernel_of(name)

    def interpreted(arrays, sizes, backward):
        schedule_of.cache_clear()
        return interpret(schedule_of(kernel, (*map(Layout.of, arrays),), sizes, backward), arrays)

    def results():
        dtypes = [x.dtype for x in inputs_of(*traced(name))[0]]
        trial = _Trial(kernel, "triton", dtypes, None, None, interpreted)
        return [trial.by_kernel(*example)[0] for example in trial.examples()]

    expected = results()
    for block in sweep.BLOCKS[name]:
        monkeypatch.setitem(TILINGS, name, TILINGS[name]._replace(block=block))
        assert_close(results(), expected)
