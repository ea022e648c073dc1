"""Each part of the package imports only from the layers above its own, and importing the package stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import glasstile

PACKAGE = Path(glasstile.__file__).parent
LAYERS = (
    ("diagnostics",),
    ("ir",),
    ("arith",),
    ("layout",),
    ("isa",),
    ("analysis",),
    ("language", "passes", "codegen", "sim"),  # none of these imports another
    ("pipeline",),
    ("runtime",),
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FILES = [path for name in DEPTH for path in sorted((PACKAGE / name).rglob("*.py"))]


def imported_parts(path):
    """The part of glasstile that each import names, inside functions too. The package itself is `""`."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            modules = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            modules = [[*base, *(node.module.split(".") if node.module else ()), alias.name] for alias in node.names]
        else:
            continue
        yield from ((node.lineno, "".join(module[1:2])) for module in modules if module[0] == "glasstile")


@pytest.mark.parametrize("part", DEPTH)
def test_a_part_imports_only_from_above(part):
    wrong = [
        f"{path.relative_to(PACKAGE)}:{line} imports glasstile.{other}"
        for path in FILES
        if path.is_relative_to(PACKAGE / part)
        for line, other in imported_parts(path)
        if other != part and DEPTH.get(other, len(LAYERS)) >= DEPTH[part]
    ]
    assert wrong == []


def test_importing_loads_no_heavy_module():
    heavy = ["torch", "ml_dtypes", "rich", "typer", "pygments", "platformdirs"]
    heavy += [f"glasstile.{name}" for name in ("sim", "pipeline", "codegen")]
    script = f"import sys, glasstile, glasstile.language; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_every_public_name_exists():
    assert [name for name in glasstile.__all__ if not hasattr(glasstile, name)] == []
