"""Reads the command line. Nothing heavy is imported until a command needs it."""

import argparse
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

AGREES, DISAGREES, COULD_NOT_RUN = 0, 1, 2
_SPEC_FILE = "a Python file with specs"
_CHECKED_BACKENDS = "default: those that are installed; nnx and keras are checked only if named"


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
    build.add_argument("files", type=Path, nargs="+", metavar="FILE", help=_SPEC_FILE)
    check.add_argument("file", type=Path, metavar="FILE", help=_SPEC_FILE)
    for command, more in ((build, "default: all three"), (check, _CHECKED_BACKENDS)):
        text = f"torch, jax or tensorflow; may be repeated ({more})"
        command.add_argument("--backend", action="append", metavar="NAME", help=text)
    build.add_argument("-o", "--output", type=Path, metavar="DIR", help="default: beside FILE")
    build.add_argument(
        "--check", action="store_true", help="write nothing, and exit 1 if a file is stale"
    )
    build.add_argument(
        "--standalone",
        action="store_true",
        help="write files that need only their framework and NumPy, and have no kernels",
    )
    _add_check_options(check)
    bench = commands.add_parser(
        "bench",
        help="time each spec with kernels and without, and measure its memory",
        description="Times the forward pass, and the forward and backward pass, on the GPU if the "
        "framework sees one. Exits 2 if a row could not run.",
    )
    _add_bench_options(bench)
    show = commands.add_parser(
        "show",
        help="print the layers and fields of each spec, or the generated code",
        description="Prints each field's tag, dtype, shape, count and sparsity. "
        "It needs no framework, and writes no file.",
    )
    show.add_argument("file", type=Path, metavar="FILE", help=_SPEC_FILE)
    show.add_argument(
        "--code", metavar="BACKEND", help="print what build writes for torch, jax or tensorflow"
    )
    for command in (build, check, bench, show):
        text = "run products in bfloat16 or float16 (default: in the model's own dtype)"
        command.add_argument("--compute", metavar="DTYPE", help=text)
    show.add_argument("--seed", type=int, default=0, metavar="N", help="for random masks")
    imports = commands.add_parser(
        "import",
        help="write a PyTorch module as a spec, and its weights beside that",
        description="It compares the spec with the module, and writes nothing if they differ.",
    )
    imports.add_argument(
        "place",
        metavar="FILE:NAME",
        help="a function that gives a module and its example arguments",
    )
    imports.add_argument("-o", "--output", type=Path, required=True, metavar="SPEC.py")
    imports.add_argument("--force", action="store_true", help="overwrite files that exist")
    imports.add_argument(
        "--evaluation-only",
        action="store_true",
        help="compute in both modes what the module does in evaluation",
    )
    doctor = commands.add_parser(
        "doctor",
        help="list frameworks, devices and versions, and try each kernel",
        description="Exits 1 if a kernel that is installed fails or cannot run, or if a package is "
        "known to be faulty. It needs the extra `check`.",
    )
    doctor.add_argument(
        "--architecture",
        metavar="NAME",
        help="instead, compile every kernel for a GPU such as sm_90 or gfx942, and print its "
        "registers, spills and shared memory; this needs only the extra `triton`, and no GPU",
    )
    return parser


def _repeated(command: argparse.ArgumentParser, flag: str, metavar: str, text: str) -> None:
    command.add_argument(flag, action="append", metavar=metavar, help=f"{text}; may be repeated")


def _add_bench_options(bench: argparse.ArgumentParser) -> None:
    add, repeated = bench.add_argument, functools.partial(_repeated, bench)
    add("file", type=Path, metavar="FILE", help=_SPEC_FILE)
    repeated("--backend", "NAME", "torch, jax or tensorflow (default: those that are installed)")
    repeated("--layer", "NAME", "only this spec of the file")
    repeated("--method", "NAME", "default: forward, or every method of a spec that has none")
    repeated("--size", "NAME=N", "a run-time size, as in time=128, ...=4096 or ...=32,128")
    add("--dtype", default="float32", help="float32 (the default), float16, bfloat16 or float64")
    add("--kernels", default="auto", metavar="MODE", help="to compare with off (default: auto)")
    add("--eager", action="store_true", help="run op by op (the default on torch)")
    add(
        "--compiled",
        action="store_true",
        help="run under torch.compile, jax.jit or tf.function (the default on jax and tensorflow)",
    )
    add("--seconds", type=float, default=1.0, help="about how long a row is timed (default: 1)")
    add("--json", type=Path, metavar="FILE", help="also write the figures as JSON")


def _add_check_options(check: argparse.ArgumentParser) -> None:
    repeated = functools.partial(_repeated, check)
    repeated("--layer", "NAME", "only this spec of the file")
    repeated("--check", "NAME", "only this row of the report, such as values or gradients")
    repeated("--against", "BACKEND=FILE:NAME", "check the hand-written model that NAME() builds")
    repeated("--domain", "NAME=LOW:HIGH", "narrow an argument, a field or a run-time size")
    repeated("--vary", "PATH=A,B", "check each of these values of a static field")
    check.add_argument("--seed", type=int, default=0, help="the same seed draws the same cases")
    check.add_argument(
        "--examples",
        type=int,
        metavar="N",
        help="cases for each method and mode (default: 25, or fewer for a costly model)",
    )
    check.add_argument("--deep", action="store_true", help="100 cases, more shapes, and Inductor")
    check.add_argument(
        "--kernels", default="auto", metavar="MODE", help="auto, off, require or interpret"
    )
    check.add_argument(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="for one case on one backend (default: 300)",
    )
    check.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    check.add_argument("--html", type=Path, metavar="FILE", help="also write it as one page")
    check.add_argument(
        "--scripts", type=Path, metavar="DIR", help="write a script that reproduces each failure"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `isolayer` command, by default with `sys.argv`, and returns its exit code.

    >>> import pathlib, tempfile
    >>> from isolayer.cli import main
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "models.py")
    ...     _ = file.write_text("from isolayer import layers; head = layers.Dense(4, 2)")
    ...     main(["build", str(file), "--backend", "torch"])  # doctest: +ELLIPSIS
    wrote ...models_torch.py
    0
    """
    options = _parser().parse_args(arguments)
    from isolayer.spec import SpecError

    commands = {
        "build": _build,
        "check": _check,
        "bench": _bench,
        "show": _show,
        "doctor": _doctor,
        "import": _import,
    }
    try:
        return commands[options.command](options)
    except SpecError as error:
        print(f"error: {error}", file=sys.stderr)
        return COULD_NOT_RUN


def _build(options: argparse.Namespace) -> int:
    from isolayer.cli.build import generate, is_current, write_all
    from isolayer.spec import SpecError

    files: dict[Path, bytes] = {}
    for file in dict.fromkeys(options.files):
        folder = options.output or file.parent
        own = generate(file, folder, options.backend, options.standalone, options.compute)
        if clashes := own.keys() & files.keys():
            raise SpecError(f"two files would both write {min(clashes)}. Rename {file}.")
        files |= own
    stale = {path: content for path, content in files.items() if not is_current(path, content)}
    if not options.check:
        write_all(stale)
    for path in files:
        if path not in stale:
            print(f"current {path}")
        else:
            print(f"stale {path}" if options.check else f"wrote {path}")
    return DISAGREES if options.check and stale else AGREES


def _show(options: argparse.Namespace) -> int:
    from isolayer.cli.show import show_code, show_trees

    if options.code is None:
        show_trees(options.file, options.seed)
    else:
        show_code(options.file, options.code, options.compute)
    return AGREES


def _check(options: argparse.Namespace) -> int:
    from isolayer.cli.check import check_file

    reports = check_file(options)
    if any(report.failures for report in reports):
        return DISAGREES
    return AGREES if all(report.ok for report in reports) else COULD_NOT_RUN


def _bench(options: argparse.Namespace) -> int:
    from isolayer.cli.bench.command import bench_file

    return AGREES if bench_file(options) else COULD_NOT_RUN


def _import(options: argparse.Namespace) -> int:
    from isolayer.cli.importing import import_module

    import_module(options.place, options.output, options.force, options.evaluation_only)
    return AGREES


def _doctor(options: argparse.Namespace) -> int:
    if options.architecture is not None:
        from isolayer.cli.resources import compile_for

        return AGREES if compile_for(options.architecture) else DISAGREES
    from isolayer.cli.doctor import examine

    return AGREES if examine() else DISAGREES
