"""`pytest --gt-target TARGET` runs kernel tests on a chosen target.

pytest loads this into every project in the environment, so each name has our prefix, and without the option or the
fixture it changes nothing.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import Any

import pytest

_FIXTURE = "gt_target"


def pytest_addoption(parser: pytest.Parser) -> None:
    text = (
        'where kernels compiled for "auto" run, such as sim:sm_90a; tests that take `gt_target` run on each of several'
    )
    parser.getgroup("glasstile").addoption("--gt-target", action="append", default=[], metavar="TARGET", help=text)
    parser.addini("gt_targets", "the targets when there is no --gt-target", type="args")


def split_targets(options: Sequence[str]) -> list[str]:
    """The targets that repeats of an option name, each perhaps with commas. A wrong one ends the run."""
    targets = list(dict.fromkeys(each.strip() for option in options for each in option.split(",") if each.strip()))
    for each in targets:
        from glasstile.diagnostics import Error
        from glasstile.runtime.targets import parse_target

        try:
            parse_target(each)
        except Error as error:
            raise pytest.UsageError(str(error)) from None
    return targets


def parametrize(metafunc: pytest.Metafunc, fixture: str, targets: Sequence[str], scope: Any = "session") -> None:
    """Repeat a test that uses `fixture` for each target, unless the test lists its own."""
    if fixture in metafunc.fixturenames:
        marks = metafunc.definition.iter_markers("parametrize")
        listed = [mark.args[0] if mark.args else mark.kwargs["argnames"] for mark in marks]
        names = {name.strip() for each in listed for name in (each.split(",") if isinstance(each, str) else each)}
        if fixture not in names:
            metafunc.parametrize(fixture, list(dict.fromkeys(targets)), scope=scope)


def _chosen(config: pytest.Config) -> list[str]:
    """This works before the command line is parsed in full."""
    options = config.getoption(_FIXTURE, None) or getattr(config.known_args_namespace, _FIXTURE, None)
    return split_targets(options or config.getini("gt_targets"))


def _select(target: Any) -> pytest.MonkeyPatch:
    patch = pytest.MonkeyPatch()
    if target and isinstance(target, str) and target != "auto":
        patch.setenv("GLASSTILE_TARGET", target)
    return patch


def pytest_configure(config: pytest.Config) -> None:
    if targets := _chosen(config):
        config.add_cleanup(_select(targets[0]).undo)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """A conftest file may compile kernels, or call `gt.as_tilelang`, as it is imported."""
    pytest_configure(early_config)


def pytest_report_header(config: pytest.Config) -> list[str]:
    targets = _chosen(config)
    further = f", and for tests that take `{_FIXTURE}` also {', '.join(targets[1:])}" * (len(targets) > 1)
    return [f"glasstile target: {targets[0]}{further}"] if targets else []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _FIXTURE in metafunc.fixturenames and (targets := _chosen(metafunc.config)):
        parametrize(metafunc, _FIXTURE, targets)


@pytest.hookimpl(hookwrapper=True)  # the newer `wrapper=True` would stop an old pytest from starting
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, Any, None]:
    patch = _select(item.callspec.params.get(_FIXTURE) if hasattr(item, "callspec") else None)
    yield
    patch.undo()


@pytest.fixture(scope="session")
def gt_target() -> str:
    """The glasstile target of this test, from --gt-target. Kernels that it compiles for "auto" get it too."""
    return "auto"
