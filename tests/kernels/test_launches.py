"""What can be shown of every Triton kernel without a GPU. The slow tests add more cards."""

import math
import re
import subprocess

import pytest
import triton
from launches import LAUNCHES, launch_of
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isolayer.kernels.kernel import MAX_GRID
from isolayer.kernels.ptx import compile_launch, entry_parameters, xla_call

SHARED_MEMORY_WITHOUT_OPT_IN = 48 * 1024
each_launch = pytest.mark.parametrize("name", LAUNCHES)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@each_launch
@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [
        (90, "float32"),
        *(slow(card, dtype) for card in (80, 100) for dtype in ("float32", "float16")),
        *(slow(card, "bfloat16") for card in (90, 100)),
    ],
)
def test_it_compiles_with_no_spills_for_buffers_that_xla_can_pass(
    name, architecture, dtype, tmp_path
):
    for launch in launch_of(name, dtype).chain():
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
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_it_compiles_for_amd_with_no_spills(name, dtype):
    for launch in launch_of(name, dtype).chain():
        compiled = compile_launch(launch, "gfx942")
        assert re.search(r"\.vgpr_spill_count: +0\b", compiled.asm["amdgcn"])
        assert compiled.metadata.shared <= 64 * 1024


@pytest.mark.slow
@each_launch
def test_past_two_billion_entries_its_grid_is_legal_and_its_rows_have_64_bit_offsets(name):
    for launch in launch_of(name, rows=2**32 if "few" in name else 2**27).chain():
        assert math.prod(launch.inputs[1 if "spline" in name else 0].shape) >= 2**31
        assert all(1 <= size <= most for size, most in zip(launch.grid, MAX_GRID, strict=True))
        code = compile_launch(launch, 90).asm["ttir"]
        [program] = re.findall(r"(%\w+) = tt\.get_program_id", code)
        uses = [line for line in code.splitlines() if re.search(rf"= .*{program}\b", line)]
        assert uses
        assert all("arith.extsi" in line and "to i64" in line for line in uses)


@pytest.mark.slow
@each_launch
@pytest.mark.parametrize("integer", ["i32", "i64"])
def test_it_compiles_with_sizes_passed_at_run_time_as_pytorch_does(name, integer):
    pointers = {"float32": "*fp32", "int32": "*i32", "bool": "*u1"}
    for launch in launch_of(name).chain():
        types = launch.arguments([pointers[x.dtype] for x in launch.inputs + launch.outputs])
        types |= dict.fromkeys(launch.sizes, integer) | dict.fromkeys(launch.constants, "constexpr")
        source = ASTSource(launch.function, types, constexprs=dict(launch.constants))
        options = launch.options(is_nvidia=True)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        scalars = [p for p in entry_parameters(compiled.asm["ptx"]) if ".ptr" not in p]
        assert len(scalars) == len(launch.sizes)


def test_pytorchs_launch_does_not_leave_fusion_to_tritons_default():
    assert launch_of(next(iter(LAUNCHES))).options(is_nvidia=True)["enable_fp_fusion"]
