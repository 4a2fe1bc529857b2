"""What can be shown of every Triton kernel without a GPU. The slow tests add more cards."""

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from isolayer.kernels.machinery.interpreter import pointer_type
from isolayer.kernels.machinery.ptx import (
    compile_launch,
    entry_parameters,
    resources_of,
    triton_ir,
    xla_calls,
)
from isolayer.kernels.machinery.tilings import TILINGS
from isolayer.kernels.machinery.triton_ir import sum_in_16_bits, wrapped_offset
from isolayer.kernels.workloads import WORKLOADS, schedule_for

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
    resources = resources_of(schedule_for(name, dtype), architecture)
    assert resources.spills == 0
    assert resources.shared_memory <= SHARED_MEMORY_WITHOUT_OPT_IN
    for call in xla_calls(schedule_for(name, dtype), architecture):
        assert f".target sm_{architecture}" in call.texts["kernel_data"]
        assert len(entry_parameters(call.texts["kernel_data"])) == len(call.operands + call.outputs)


@pytest.mark.slow
@each_launch
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("card", ["gfx90a", "gfx942", "gfx950"])
def test_it_compiles_for_amd_with_no_spills(name, dtype, card):
    resources = resources_of(schedule_for(name, dtype), card)
    assert resources.spills == 0
    assert resources.shared_memory <= 64 * 1024


@pytest.mark.parametrize("card", ["gfx90a", "gfx950"])
def test_a_sixteen_bit_product_compiles_where_there_is_no_tf32(card):
    assert compile_launch(schedule_for("masked_product", "float16"), 0, card).asm["hsaco"]


def test_a_sixteen_bit_product_takes_tf32_where_there_is_and_float32_never_does():
    narrow, wide = (
        compile_launch(schedule_for("masked_product", dtype), 0, 90).asm["ptx"]
        for dtype in ("float16", "float32")
    )
    assert ("tf32" in narrow, "tf32" in wide) == (True, False)


def test_spills_are_counted():
    starved = schedule_for("masked_product")
    starved.steps[0].settings["maxnreg"] = 24
    registers, spills, _ = resources_of(starved, 90)
    assert (registers, spills > 0) == (24, True)


def test_each_workload_has_its_own_tiling(monkeypatch):
    assert [*WORKLOADS] == [*TILINGS]
    for name in WORKLOADS:
        monkeypatch.setitem(TILINGS, name, TILINGS[name]._replace(warps=1))
        assert {step.settings["num_warps"] for step in schedule_for(name).steps} == {1}
        monkeypatch.undo()


@each_launch
def test_past_two_billion_entries_its_grid_is_legal_and_its_offsets_have_64_bits(name):
    schedule = schedule_for(name, rows=2**32 if "long" in name else 2**28)
    assert max(x.size for x in schedule.buffers) > 2**31
    for launch, step in enumerate(schedule.steps):
        assert wrapped_offset(triton_ir(schedule, launch), step.grid) is None


@pytest.mark.slow
@each_launch
def test_it_adds_up_in_float32(name):
    schedule = schedule_for(name, "float16")
    assert not any(sum_in_16_bits(triton_ir(schedule, at)) for at in range(len(schedule.steps)))


@pytest.mark.slow
@each_launch
@pytest.mark.parametrize("integer", ["i32", "i64"])
def test_it_compiles_with_sizes_passed_at_run_time_as_pytorch_does(name, integer):
    schedule = schedule_for(name)
    for step in schedule.steps:
        numbers = {k: x.replace("i32", integer) for k, x in step.scalar_types().items()}
        constants = {k: x for k, x in step.constants.items() if k not in numbers}
        types = step.arguments([*map(pointer_type, schedule.buffers)])
        types |= numbers | dict.fromkeys(constants, "constexpr")
        source, options = ASTSource(step.function, types, constants), step.options(is_nvidia=True)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        scalars = [p for p in entry_parameters(compiled.asm["ptx"]) if ".ptr" not in p]
        assert len(scalars) == len(numbers)


def test_pytorchs_launch_does_not_leave_fusion_to_tritons_default():
    [step] = schedule_for("keep_top_k short").steps
    assert step.options(is_nvidia=True)["enable_fp_fusion"]
