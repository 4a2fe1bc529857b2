"""What can be shown of every Triton kernel without a GPU. The slow tests add more cards."""

import dataclasses
import math
import re

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isolayer.kernels.machinery.kernel import MAX_GRID
from isolayer.kernels.machinery.ptx import compile_launch, entry_parameters, resources_of, xla_call
from isolayer.kernels.machinery.tilings import TILINGS
from isolayer.kernels.machinery.workloads import WORKLOADS, launch_of

SHARED_MEMORY_WITHOUT_OPT_IN = 48 * 1024
each_launch = pytest.mark.parametrize("name", WORKLOADS)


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
def test_it_compiles_with_no_spills_for_buffers_that_xla_can_pass(name, architecture, dtype):
    resources = resources_of(launch_of(name, dtype), architecture)
    assert resources.spills == 0
    assert resources.shared_memory <= SHARED_MEMORY_WITHOUT_OPT_IN
    for launch in launch_of(name, dtype).chain():
        call = xla_call(launch, architecture)
        assert f".target sm_{architecture}" in call.texts["kernel_data"]
        assert len(entry_parameters(call.texts["kernel_data"])) == len(launch.inputs + call.outputs)


@pytest.mark.slow
@each_launch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("card", ["gfx90a", "gfx942", "gfx950"])
def test_it_compiles_for_amd_with_no_spills(name, dtype, card):
    resources = resources_of(launch_of(name, dtype), card)
    assert resources.spills == 0
    assert resources.shared_memory <= 64 * 1024


@pytest.mark.parametrize("card", ["gfx90a", "gfx950"])
def test_a_sixteen_bit_product_compiles_where_there_is_no_tf32(card):
    assert compile_launch(launch_of("masked_product", "float16"), card).asm["hsaco"]


def test_a_sixteen_bit_product_takes_tf32_where_there_is_and_float32_never_does():
    narrow, wide = (
        compile_launch(launch_of("masked_product", dtype), 90).asm["ptx"]
        for dtype in ("float16", "float32")
    )
    assert ("tf32" in narrow, "tf32" in wide) == (True, False)


def test_spills_are_counted():
    starved = dataclasses.replace(launch_of("masked_product"), registers=24)
    registers, spills, _ = resources_of(starved, 90)
    assert (registers, spills > 0) == (24, True)


def test_each_workload_has_its_own_tiling(monkeypatch):
    assert [*WORKLOADS] == [*TILINGS]
    for name in WORKLOADS:
        monkeypatch.setitem(TILINGS, name, TILINGS[name]._replace(warps=1))
        assert {launch.warps for launch in launch_of(name).chain()} == {1}
        monkeypatch.undo()


@pytest.mark.slow
@each_launch
def test_past_two_billion_entries_its_grid_is_legal_and_its_rows_have_64_bit_offsets(name):
    for launch in launch_of(name, rows=2**32 if "long" in name else 2**27).chain():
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
    assert launch_of(next(iter(WORKLOADS))).options(is_nvidia=True)["enable_fp_fusion"]
