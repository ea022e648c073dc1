"""What a pass changed in the IR's text.

A line is unchanged if only its indentation followed a change around it, or if only the primes that tell equal names
apart were renumbered. Such a line is shown as it reads after the pass.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

CONTEXT_LINES = 2
_MOST_CANDIDATES = 10_000  # pairs of equal lines: difflib's diffs read best, but take cubic time on unrolled code
_PRIME = re.compile(r"'\d+")
_NAME = re.compile(r"[\w.]+(?:'\d+)?")
_DECLARATION = re.compile(r"\s*\S+: (?:global|shared|fragment|local)\(.*\)$")
_BOUND = re.compile(r"\s*(?:for (.*?) in |([^=\[(]*) = )")


class Row(NamedTuple):
    """A line's position before the pass and after it. One that was added or removed lacks one of them."""

    old: int | None
    new: int | None

    @property
    def sign(self) -> str:
        return "+" if self.old is None else "-" if self.new is None else " "


def _parents(lines: Sequence[str]) -> list[int | None]:
    """For each line, the one that it is nested in."""
    parents: list[int | None] = []
    open_: list[tuple[int, int]] = []
    for position, line in enumerate(lines):
        depth = len(line) - len(line.lstrip())
        while open_ and open_[-1][0] >= depth:
            open_.pop()
        parents.append(open_[-1][1] if open_ else None)
        open_.append((depth, position))
    return parents


def _longest_common(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """A longest common subsequence, a row of its table to an integer. A bit is clear where the length goes up."""
    places: dict[str, int] = {}
    for position, line in enumerate(old):
        places[line] = places.get(line, 0) | 1 << position
    table = [(1 << len(old)) - 1]
    for line in new:
        matches = table[-1] & places.get(line, 0)
        table.append((table[-1] + matches | table[-1] - matches) & table[0])
    pairs, row = [], len(new)
    for column in reversed(range(len(old))):
        while row and not table[row] >> column & 1:
            row -= 1
            if table[row] >> column & 1:
                pairs.append((row, column))
                break
    return dict(reversed(pairs))


def _aligned(before: Sequence[str], after: Sequence[str]) -> dict[int, int]:
    """From lines of `after` to those of `before` that look alike, in order."""
    old, new = ([_PRIME.sub("", line.strip()) for line in lines] for lines in (before, after))
    repeats = Counter(old)
    if sum(repeats[line] for line in new) > _MOST_CANDIDATES:
        return _longest_common(old, new)
    blocks = SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()
    return {block.b + step: block.a + step for block in blocks for step in range(block.size)}


def _unchanged(before: Sequence[str], after: Sequence[str]) -> dict[int, int]:
    """Return the pairs of lines from `_aligned` that use the same variables and stayed in their block."""
    pairs, old_parents, new_parents = _aligned(before, after), _parents(before), _parents(after)
    survivors, kept = set(pairs.values()), {}
    former_names: dict[str, str] = {}
    for new, old in pairs.items():
        names = list(zip(_NAME.findall(after[new]), _NAME.findall(before[old])))
        if bound := _BOUND.match(after[new]):
            former_names.update(names[: len(_NAME.findall(bound[0]))])
        new_parent, old_parent = new_parents[new], old_parents[old]
        moved = new_parent in pairs and old_parent in survivors and pairs[new_parent] != old_parent
        if not moved and all(was in (name, former_names.get(name)) for name, was in names):
            kept[new] = old
    return kept


def compare(before: Sequence[str], after: Sequence[str]) -> list[Row]:
    """Every line of both texts, in order. Buffers are declared in order of first use, which is no change either."""
    kept = _unchanged(before, after)
    survivors = set(kept.values())
    declared: dict[str, list[int]] = {}
    for old, line in enumerate(before):
        if old not in survivors and _DECLARATION.match(line):
            declared.setdefault(line, []).append(old)
    moved = {new: declared[line].pop(0) for new, line in enumerate(after) if new not in kept and declared.get(line)}
    survivors.update(moved.values())
    rows: list[Row] = []
    old_start = new_start = 0
    for new, old in [*kept.items(), (len(after), len(before))]:
        rows += [Row(each, None) for each in range(old_start, old) if each not in survivors]
        rows += [Row(moved.get(each), each) for each in range(new_start, new)] + [Row(old, new)]
        old_start, new_start = old + 1, new + 1
    return rows[:-1]


def hunks(rows: Sequence[Row]) -> Iterator[range]:
    """The stretches of `rows` that hold the changes, with their context."""
    start = stop = 0
    for position in (position for position, row in enumerate(rows) if row.sign != " "):
        if position - CONTEXT_LINES > stop:
            yield from [range(start, stop)] * bool(stop)
            start = position - CONTEXT_LINES
        stop = min(position + CONTEXT_LINES + 1, len(rows))
    yield from [range(start, stop)] * bool(stop)


def unified(before: tuple[str, str], after: tuple[str, str]) -> str:
    """Between two stages, each a name and a text. It is empty if nothing changed."""
    old, new = before[1].split("\n")[:-1], after[1].split("\n")[:-1]
    rows, lines = compare(old, new), []

    def span(stretch: range, absent: str) -> str:
        first, count = (sum(row.sign != absent for row in part) for part in (rows[: stretch.start], shown))
        return f"{first + bool(count)},{count}"

    for stretch in hunks(rows):
        shown = rows[stretch.start : stretch.stop]
        lines.append(f"@@ -{span(stretch, '+')} +{span(stretch, '-')} @@")
        lines += [row.sign + (old[row.old or 0] if row.new is None else new[row.new]) for row in shown]
    return "\n".join([f"--- {before[0]}", f"+++ {after[0]}", *lines]) if lines else ""
