"""The user's Python, and a number for each statement in it. These numbers tie the parts of the page together."""

from __future__ import annotations

import ast
import linecache
import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from glasstile.diagnostics import Location

NO_PLACE = -1
_MARGIN_LINES = 2  # around a statement that is in no function


class _File:
    def __init__(self, name: str) -> None:
        self.lines = [line.rstrip().expandtabs(4) for line in linecache.getlines(name)]
        try:
            self._nodes = list(ast.walk(ast.parse("".join(linecache.getlines(name)))))
        except (SyntaxError, ValueError):  # a notebook cell may hold more than Python
            self._nodes = []

    @cached_property
    def _starts(self) -> dict[int, int]:
        """For each line of a simple statement, or of the head of a compound one, the first of those lines."""
        starts: dict[int, int] = {}
        for node in self._nodes:
            if isinstance(node, ast.stmt):
                first, body = _first_line(node), getattr(node, "body", None) or getattr(node, "cases", None)
                last = max(node.lineno, _first_line(body[0]) - 1) if body else node.end_lineno or first
                starts.update(dict.fromkeys(range(first, last + 1), first))
        return starts

    def statement(self, line: int) -> int:
        return self._starts.get(line, line)

    def around(self, line: int) -> range:
        """Return the innermost function that holds a line."""
        functions = (node for node in self._nodes if isinstance(node, ast.FunctionDef))
        spans = (range(_first_line(node), (node.end_lineno or 0) + 1) for node in functions)
        nearby = range(max(line - _MARGIN_LINES, 1), max(min(line + _MARGIN_LINES, len(self.lines)), line) + 1)
        fallback = nearby if self.lines else range(line, line + 1)
        return min((span for span in spans if line in span), key=len, default=fallback)


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (getattr(node, "pattern", node), *getattr(node, "decorator_list", ())))


class Places:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._numbers: dict[Location, int] = {}

    def number(self, where: Location | None) -> int:
        if where is None or not where.line:
            return NO_PLACE
        if where.file not in self._files:
            self._files[where.file] = _File(where.file)
        start = Location(where.file, self._files[where.file].statement(where.line))
        return self._numbers.setdefault(start, len(self._numbers))

    def numbers(self, locations: Iterable[Location]) -> list[int]:
        return [number for number in dict.fromkeys(map(self.number, locations)) if number != NO_PLACE]

    def known(self, where: Location | None) -> int:
        """Return the number of what a toolchain cites, if it has one.

        It may cite a helper, or our file by a longer path.
        """
        if where is None:
            return NO_PLACE
        path = os.path.normpath(where.file)
        names = (
            name for name in self._files if f"{os.sep}{path}".endswith(os.path.normpath(os.sep + name.lstrip(os.sep)))
        )
        file = where.file if where.file in self._files else max(names, key=len, default=None)
        if file is None:
            return NO_PLACE
        return self._numbers.get(Location(file, self._files[file].statement(where.line)), NO_PLACE)

    def facts(self) -> dict[str, Any]:
        """Return the page's data on places. `python` has each file's rows as `[line, text, place]`."""
        python = []
        for name, file in self._files.items():
            shown = sorted({line for where in self._numbers if where.file == name for line in file.around(where.line)})
            texts = [
                "".join(file.lines[line - 1 : line]) if file.lines else "# Python kept no source" for line in shown
            ]
            margin = min((len(text) - len(text.lstrip()) for text in texts if text), default=0)
            places = (self._numbers.get(Location(name, file.statement(line)), NO_PLACE) for line in shown)
            rows = [[line, text[margin:], place] for line, text, place in zip(shown, texts, places)]
            python.append({"name": os.path.basename(name), "rows": rows})
        places_ = [{"label": str(where), "line": where.line, "text": where.text} for where in self._numbers]
        return {"python": python, "places": places_}
