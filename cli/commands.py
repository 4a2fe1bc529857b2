"""Reads the command line. Nothing heavy is imported until a command needs it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

AGREES, DISAGREES, COULD_NOT_RUN = 0, 1, 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="isolayer",
        description="Declare a layer once; get native PyTorch, JAX and TensorFlow modules.",
    )
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser(
        "build",
        help="write a native module for each framework",
        description="Writes FILE_torch.py, FILE_jax.py and FILE_tensorflow.py, with a class for "
        "each layer that FILE assigns to a module-level name. It needs no framework.",
    )
    check = commands.add_parser(
        "check",
        help="compare each backend with the float64 reference",
        description="Exit codes: 0 agrees, 1 disagrees, 2 could not run.",
    )
    for command, default in ((build, "all three"), (check, "each one that is installed")):
        command.add_argument("file", type=Path, metavar="FILE", help="a Python file with specs")
        command.add_argument(
            "--backend",
            action="append",
            metavar="NAME",
            help=f"torch, jax or tensorflow; may be repeated (default: {default})",
        )
    build.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: beside FILE")
    build.add_argument(
        "--check", action="store_true", help="write nothing, and exit 1 if a file is stale"
    )
    check.add_argument("--seed", type=int, default=0, help="the same seed draws the same cases")
    check.add_argument(
        "--examples", type=int, metavar="N", help="cases for each method and mode (default: 25)"
    )
    check.add_argument(
        "--kernels", default="auto", metavar="MODE", help="auto, off, require or interpret"
    )
    show = commands.add_parser(
        "show",
        help="print the layers and fields of each spec, or the generated code",
        description="Prints each field's tag, dtype, shape, count and sparsity. "
        "It needs no framework, and writes no file.",
    )
    show.add_argument("file", type=Path, metavar="FILE", help="a Python file with specs")
    show.add_argument(
        "--code", metavar="BACKEND", help="print what build writes for torch, jax or tensorflow"
    )
    show.add_argument("--seed", type=int, default=0, metavar="N", help="for random masks")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    from isolayer.spec import SpecError

    try:
        return {"build": _build, "check": _check, "show": _show}[options.command](options)
    except SpecError as error:
        print(f"error: {error}", file=sys.stderr)
        return COULD_NOT_RUN


def _build(options: argparse.Namespace) -> int:
    from isolayer.cli.building import generate, is_current, write_all

    files = generate(options.file, options.output or options.file.parent, options.backend)
    stale = {path: content for path, content in files.items() if not is_current(path, content)}
    if not options.check:
        write_all(stale)
    for path in files:
        print(f"{('stale' if options.check else 'wrote') if path in stale else 'current'} {path}")
    return DISAGREES if options.check and stale else AGREES


def _show(options: argparse.Namespace) -> int:
    from isolayer.cli.showing import show_code, show_trees

    if options.code is None:
        show_trees(options.file, options.seed)
    else:
        show_code(options.file, options.code)
    return AGREES


def _check(options: argparse.Namespace) -> int:
    from rich.console import Console

    from isolayer.cli.spec_files import load_specs
    from isolayer.conformance.running import DEFAULT_EXAMPLES, check_all

    specs, console = load_specs(options.file), Console()
    examples = DEFAULT_EXAMPLES if options.examples is None else options.examples
    with Console(stderr=True).status("Checking"):
        reports = check_all(specs, options.backend, options.seed, examples, options.kernels)
    for report in reports:
        console.print(report, "")
    if any(report.failures for report in reports):
        console.print("The backends disagree with the reference.", style="bold red")
        return DISAGREES
    if not all(report.ok for report in reports):
        console.print("Some checks could not run.", style="bold yellow")
        return COULD_NOT_RUN
    console.print("Every backend agrees with the reference.", style="bold green")
    return AGREES
