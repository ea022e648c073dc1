"""Puts the facts, the styles and the scripts into one file."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from html import escape
from pathlib import Path
from string import Template

from glasstile.diagnostics import ArgumentError, Error
from glasstile.kernels.kernel import CompiledKernel
from glasstile.tools.inspect.report.facts import Counts, facts_of
from glasstile.tools.inspect.report.times import Timings

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = (
    "elements",
    "listing",
    "python",
    "code",
    "passes",
    "layouts",
    "memory",
    "tables",
    "timeline",
    "time",
    "main",
)
_FRAME_STYLE = "width:100%;height:640px;border:1px solid #8884;border-radius:8px;resize:vertical"


def render(kernel: CompiledKernel, counts: Counts, timings: Timings) -> str:
    # Without a `<`, nothing in the user's text can end the script element that holds it.
    facts = json.dumps(facts_of(kernel, counts, timings), separators=(",", ":")).replace("<", "\\u003c")
    return Template((_PAGE / "page.html").read_text("utf-8")).substitute(
        title=escape(f"{kernel.program.name} for {kernel.target}"),
        style=(_PAGE / "page.css").read_text("utf-8"),
        facts=facts,
        script="\n".join((_PAGE / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
    )


def is_report(path: Path) -> bool:
    """Whether a file opens as our page does, up to its title."""
    opening = (_PAGE / "page.html").read_text("utf-8").partition("<title>")[0]
    with suppress(OSError):
        return path.read_text("utf-8", "replace").startswith(opening)
    return False


def write(kernel: CompiledKernel, path: str | os.PathLike[str], counts: Counts, timings: Timings) -> Path:
    if not isinstance(path, str | os.PathLike):
        message = f"a report needs a path, not {type(path).__name__}"
        raise ArgumentError("type", message, fix='call `kernel.report("kernel.html", *args)`')
    text, path = render(kernel, counts, timings), Path(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise Error("report", f"the report cannot be written to `{path}`: {error.strerror}") from None
    return path


def embedded(kernel: CompiledKernel) -> str:
    """Return the page as markup for a notebook.

    The frame keeps the page and the notebook apart, and the line above it outlives a sanitiser.
    """
    page = escape(render(kernel, {}, {}))
    frame = f'<iframe sandbox="allow-scripts" style="{_FRAME_STYLE}" srcdoc="{page}"></iframe>'
    markup = f"<div><code>{escape(repr(kernel))}</code>{frame}</div>"
    return markup.encode("ascii", "xmlcharrefreplace").decode()  # the frame has the encoding of whatever holds it
