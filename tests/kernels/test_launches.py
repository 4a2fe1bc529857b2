"""What can be shown of every Triton kernel without a GPU. The slow tests add more cards."""

import math
import re
import subprocess

import pytest
import triton
from launches import LAUNCHES, launch_of

from isolayer.kernels.kernel import MAX_GRID
from isolayer.kernels.ptx import compile_launch, entry_parameters, xla_call

SHARED_MEMORY_WITHOUT_OPT_IN = 48 * 1024
each_launch = pytest.mark.parametrize("name", LAUNCHES)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@each_launch
@pytest.mark.parametrize(
    ("architecture", "dtype"), [(90, "float32"), slow(80, "float16"), slow(100, "bfloat16")]
)
def test_it_compiles_with_no_spills_for_buffers_that_xla_can_pass(
    name, architecture, dtype, tmp_path
):
    launch = launch_of(name, dtype)
    compiled = compile_launch(launch, architecture)
    (tmp_path / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"STACK:0 .*LOCAL:0 ", usage), usage
    assert f".target sm_{architecture}" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= SHARED_MEMORY_WITHOUT_OPT_IN
    call = xla_call(launch, architecture)
    assert len(entry_parameters(call.texts["kernel_data"])) == len(launch.inputs + call.outputs)


@pytest.mark.slow
@each_launch
def test_it_compiles_for_amd_with_no_spills(name):
    compiled = compile_launch(launch_of(name), "gfx942")
    assert re.search(r"\.vgpr_spill_count: +0\b", compiled.asm["amdgcn"])
    assert compiled.metadata.shared <= 64 * 1024


@pytest.mark.slow
@each_launch
def test_past_two_billion_entries_its_grid_is_legal_and_its_rows_have_64_bit_offsets(name):
    launch = launch_of(name, rows=2**27)
    assert math.prod(launch.inputs[1 if "spline" in name else 0].shape) >= 2**31
    assert all(1 <= size <= most for size, most in zip(launch.grid, MAX_GRID, strict=True))
    code = compile_launch(launch, 90).asm["ttir"]
    [program] = re.findall(r"(%\w+) = tt\.get_program_id", code)
    uses = [line for line in code.splitlines() if re.search(rf"= .*{program}\b", line)]
    assert uses
    assert all("arith.extsi" in line and "to i64" in line for line in uses)
