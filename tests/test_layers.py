"""The shape of the package: its layers, no cycle between its folders, small folders, and a light import."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import pytest

import glasstile
from glasstile import pipeline
from glasstile.isa.chips import CHIPS

PACKAGE = Path(glasstile.__file__).parent
LAYERS = (  # a part imports only from the rows above its own
    ("diagnostics", "math", "testing"),
    ("ir",),
    ("arith",),
    ("layout",),
    ("isa",),
    ("analysis",),
    ("language", "passes", "codegen", "sim"),
    ("pipeline",),
    ("runtime",),
    ("kernels", "pytest_plugin"),
    ("tools", "profiler"),
    ("api",),
    ("autotuner",),
    ("pytorch", "compat"),
    ("__init__",),
    ("selftest",),
    ("cli", "demo"),
    ("__main__",),
)
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
FILES = [path.relative_to(PACKAGE) for path in sorted(PACKAGE.rglob("*.py"))]


def file_of(module):
    """The file that defines a module, or the name in one, given by its parts below `glasstile`."""
    for count in range(len(module), -1, -1):
        for path in (Path(*module[:count], "__init__.py"), Path("/".join(module[:count]) + ".py")):
            if (PACKAGE / path).is_file():
                return path


@cache
def tree_of(path):
    return ast.parse((PACKAGE / path).read_text("utf-8"))


@cache
def imports():
    """Each import of one of our files by another, also inside a function or only for types: `(file, line, other)`."""
    found = []
    for path in FILES:
        package = ("glasstile", *path.parts[:-1])
        for node in ast.walk(tree_of(path)):
            if isinstance(node, ast.Import):
                modules = [alias.name.split(".") for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) - node.level + 1] if node.level else ()
                modules = [[*base, *(node.module or "").split("."), alias.name] for alias in node.names]
            else:
                continue
            found += [(path, node.lineno, file_of([*filter(None, x[1:])])) for x in modules if x[0] == "glasstile"]
    return found


def part_of(path):
    return path.parts[0].removesuffix(".py")


def test_every_part_has_a_layer():
    assert {part_of(path) for path in FILES} == DEPTH.keys()


def test_a_part_imports_only_from_above():
    wrong = [
        f"{path}:{line} imports {other}"
        for path, line, other in imports()
        if part_of(other) != part_of(path) and DEPTH[part_of(other)] >= DEPTH[part_of(path)]
    ]
    assert wrong == []


def test_no_folders_import_each_other():
    """The files at the top are parts of their own, which the layers order."""
    edges = {(path.parent, other.parent): f"{path}:{line} imports {other}" for path, line, other in imports()}
    order = graphlib.TopologicalSorter()
    for importer, imported in edges:
        if importer != imported and Path() not in (importer, imported):
            order.add(importer, imported)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        pytest.fail("\n".join(edges[pair] for pair in zip(cycle[1:], cycle)))


def test_no_files_of_the_language_import_each_other_at_run_time():
    def only_for_types(path, line):
        guards = (
            node
            for node in tree_of(path).body
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        )
        return any(node.lineno < line <= node.end_lineno for node in guards)

    order = graphlib.TopologicalSorter()
    for path, line, other in imports():
        if part_of(path) == "language" and not only_for_types(path, line):
            order.add(path, other)
    order.prepare()


def test_no_folder_has_more_than_20_files():
    counts = Counter(path.parent for path in PACKAGE.rglob("*.*") if path.suffix != ".pyc")
    assert {folder: count for folder, count in counts.items() if count > 20} == {}


def test_every_pass_says_what_it_does():
    passes = [*pipeline.TILE_PASSES, *(each for chip in CHIPS.values() for each in pipeline.passes_for(chip))]
    assert {each.name for each in passes if not each.run.__doc__} == set()


def test_importing_loads_no_heavy_module():
    heavy = ["torch", "ml_dtypes", "rich", "typer", "pygments", "platformdirs"]
    heavy += [f"glasstile.{name}" for name in ("sim", "pipeline", "codegen")]
    script = f"import sys, glasstile, glasstile.language; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_a_worker_that_meets_only_numpys_types_does_without_ml_dtypes():
    """Its import takes longer than all of ours."""
    script = (
        "import sys, glasstile.autotuner.worker, glasstile.kernels.export, glasstile as gt, numpy as np\n"
        "from glasstile.selftest import matmul\n"
        "trial = matmul((64, 64, 32), 128)\n"
        "gt.compile(trial.function, target='sim:sm_90a')(*trial.inputs, np.zeros_like(trial.expected))\n"
        "print('ml_dtypes' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


def test_every_public_name_exists():
    assert [name for name in glasstile.__all__ if not hasattr(glasstile, name)] == []
