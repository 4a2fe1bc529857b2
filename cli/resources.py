"""`isolayer doctor --architecture`: what each kernel takes of a card that need not be here."""

from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from isolayer.backends.runtime.dispatch import not_installed
from isolayer.kernels.machinery.architectures import find_architecture
from isolayer.kernels.machinery.bound import LaunchError, MachineError, as_launch_error
from isolayer.kernels.workloads import WORKLOADS, kernel_of, schedule_for
from isolayer.spec import SpecError


def compile_for(card: str) -> bool:
    """Prints a row for each kernel and dtype, and gives whether all of them compiled."""
    if missing := not_installed("triton"):
        raise SpecError(f"cannot compile for {card}: {missing}.")
    try:
        architecture = find_architecture(card)
    except MachineError as error:
        raise SpecError(f"{error}.") from None
    from isolayer.kernels.machinery.ptx import resources_of

    headings = "kernel", "dtype", "registers", "spills (bytes)", "shared memory (bytes)"
    table, failures = Table(*headings, box=box.SIMPLE_HEAD), []
    table.columns[0].no_wrap = True  # or a narrow terminal would cut the kernels' names
    rows = [(name, dtype) for name in WORKLOADS for dtype in kernel_of(name).definition.dtypes]
    title = f"Compiling for {architecture.name}"
    for name, dtype in track(rows, title, console=Console(stderr=True), transient=True):
        try:
            with as_launch_error():
                resources = resources_of(schedule_for(name, dtype), architecture.name)
        except LaunchError as error:
            table.add_row(name, dtype, "FAILED")
            failures.append(f"{name} in {dtype}: {error}")
        else:
            table.add_row(name, dtype, *map(str, resources))
    console = Console(markup=False, highlight=False)
    console.print(table, *failures, sep="\n")
    count = f"{len(rows) - len(failures)} of {len(rows)}"
    console.print(f"{count} compiled for {architecture.name}. None was launched.")
    return not failures
