"""The subcommands. The exit code is 0, 1 for an error in the kernel or the script, or 2 for one in the command line."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Annotated

import typer

from glasstile import compat
from glasstile.cli import loading
from glasstile.cli.info import describe_installation
from glasstile.diagnostics import ArgumentError, Error, Location
from glasstile.diagnostics.notices import notice
from glasstile.diagnostics.version import __version__

_USAGE_KINDS = (loading.USAGE, "target", "dump", "script")
_LOADERS = ("glasstile", "typer", "click", "contextlib", "runpy", "importlib")  # they lead up to the user's code

app = typer.Typer(
    help="A GPU kernel compiler that you can see through.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Reference = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:NAME",
        help="A T.prim_func, a function that returns one, a gt.jit function, a gt.dispatch family or a kernel.",
    ),
]
Values = Annotated[
    list[str] | None,
    typer.Argument(metavar="key=value", help="The function's arguments: Python literals, or bare strings."),
]
Target = Annotated[
    str | None,
    typer.Option("--target", "-t", metavar="TARGET", help="Such as sim, sim:sm_80, cuda, cuda:sm_90a or hip:gfx942."),
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"glasstile {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """`--version` acts while it is parsed."""


@contextmanager
def _loaded(reference: str, values: list[str] | None, sizes: list[str] | None = None) -> Iterator[loading.Subject]:
    """The file may be written for TileLang, and may import it as late as when its kernel is traced."""
    is_chosen = "GLASSTILE_TARGET" in os.environ
    with compat.install():
        subject = loading.load(reference, loading.parse_values(values or []), loading.parse_values(sizes or []))
        if not is_chosen:  # without a GPU, a file that imports PyTorch has chosen "sim", which has no machine code
            os.environ.pop("GLASSTILE_TARGET", None)
        yield subject


def _mention_unused_sizes(subject: loading.Subject) -> None:
    for name in subject.sizes:
        notice(f"`{name}` is known only at run time, so the code is the same for every value of it")


@app.command()
def dump(
    reference: Reference,
    values: Values = None,
    target: Target = None,
    words: Annotated[
        list[str] | None,
        typer.Option(
            "--words",
            "-w",
            metavar="WORD,...",
            help="Dump words, such as source,sass or lower_diff. By default GLASSTILE_DUMP, or all.",
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A folder for numbered files, in place of stdout.")
    ] = None,
) -> None:
    """Print the stages of a kernel, and what the compiler chose."""
    from_environment = os.environ.pop("GLASSTILE_DUMP", "")  # else whatever the file compiles would be dumped too
    if output:
        os.environ["GLASSTILE_DUMP_DIR"] = str(output)
    with _loaded(reference, values) as subject:
        _mention_unused_sizes(subject)
        with redirect_stderr(sys.stdout):
            subject.compile(target, words or [from_environment or "all"])
    if folder := os.environ.get("GLASSTILE_DUMP_DIR"):
        print(folder)


@app.command()
def report(
    reference: Reference,
    values: Values = None,
    target: Target = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default NAME.html.")] = None,
    sizes: Annotated[
        list[str] | None,
        typer.Option("--size", "-s", metavar="name=value", help="A dynamic size or a scalar, for traffic and time."),
    ] = None,
    traffic: Annotated[bool, typer.Option(help="Simulate block 0 on zeros, and show its memory traffic.")] = True,
) -> None:
    """Write one HTML page, from Python line to machine code."""
    from glasstile.tools.inspect import report as page

    path = output or Path(f"{reference.rpartition(':')[2]}.html")
    if output is None and path.exists() and not page.is_report(path):
        raise Error("report", f"{path} exists and is not a report of glasstile", fix="name a file with `--output`")
    with _loaded(reference, values, sizes) as subject:
        kernel = subject.compile(target)
        counts = page.sampled(kernel, subject.sizes) if traffic else {}
        print(page.write(kernel, path, counts, page.timing(kernel, (), subject.sizes)))


@app.command()
def explain(
    reference: Reference,
    values: Values = None,
    target: Target = None,
    device: Annotated[
        str | None, typer.Option("--device", "-d", metavar="CARD", help="Such as H100. By default the chip's own.")
    ] = None,
    sizes: Annotated[
        list[str] | None, typer.Option("--size", "-s", metavar="name=value", help="A dynamic size or a scalar.")
    ] = None,
) -> None:
    """Predict a kernel's time without a GPU, and say what slows it."""
    from glasstile.tools.predict import findings

    with _loaded(reference, values, sizes) as subject:
        try:
            print(findings.explain(subject.compile(target), (), subject.sizes, device))
        except ArgumentError as problem:
            raise Error(
                loading.USAGE, problem.message, *problem.locations, notes=problem.notes, fix=problem.fix
            ) from None


@app.command()
def export(
    reference: Reference,
    values: Values = None,
    target: Target = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write in.")] = Path(),
    name: Annotated[str | None, typer.Option(help="The prefix of the files and functions. By default NAME.")] = None,
) -> None:
    """Write a header and a source file that call a kernel from C."""
    with _loaded(reference, values) as subject:
        _mention_unused_sizes(subject)
        print(*subject.compile(target).export(output, name or reference.replace(":", ".").split(".")[-1]), sep="\n")


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT.py")],
    args: Annotated[list[str] | None, typer.Argument(metavar="ARGS", help="Passed on to the script.")] = None,
    target: Target = None,
) -> None:
    """Run a script in which `import tilelang` gives glasstile."""
    try:
        compat.run_script(script, args or [], target)
    except Error as problem:
        frames = (Location(each.filename, each.lineno or 0) for each in traceback.extract_tb(problem.__traceback__))
        own = [where for where in frames if where.file == str(script)]
        problem.notes += [
            f"raised under {where}   {where.text}" for where in own[-1:] if where not in problem.locations
        ]
        raise


@app.command()
def info() -> None:
    """Say which toolchains and GPUs were found."""
    print(describe_installation())


@app.command()
def selftest(target: Target = None) -> None:
    """Check each kind of instruction on each GPU, against known results."""
    from glasstile import selftest as probes

    if not probes.run(target):
        raise typer.Exit(1)


def _show_as_python_would(failure: Exception) -> None:
    """From the first frame in the user's files on. A failure that has none is ours, and is shown whole."""
    frames = failure.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _LOADERS:
        frames = frames.tb_next
    is_users = frames is not None or isinstance(failure, SyntaxError)
    traceback.print_exception(type(failure), failure, frames if is_users else failure.__traceback__)


def main() -> None:
    try:
        app(prog_name="glasstile")
    except Error as problem:
        sys.stdout.flush()
        print(problem, file=sys.stderr)
        sys.exit(2 if problem.kind in _USAGE_KINDS else 1)
    except Exception as failure:
        sys.stdout.flush()
        _show_as_python_would(failure)
        sys.exit(1)
