"""The small programs in `shrunk/` each showed a fault of the compiler once. Each one's docstring says which."""

from pathlib import Path

import pytest
from fuzzer import compare, load

from glasstile.pytest_plugin import split_targets

PROGRAMS = sorted((Path(__file__).parent / "shrunk").rglob("*.py"))


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_shrunk_program_agrees_with_sim(path, request):
    source = path.read_text()
    targets = split_targets(request.config.getoption("target")) or load(source)["TARGETS"]
    outcome = compare(source, targets)
    assert outcome.agreeing == list(targets), outcome.failures[0].detail
