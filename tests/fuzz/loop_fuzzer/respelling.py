"""Other ways to write a loop's finished statements, which the normal form should undo.

They draw from `writer.spelling_rng` alone, and keep the number of statements, so a seed's sizes, order and options do
not depend on them.
"""

import re

from loop_fuzzer.writer import indented

_SHARE = 0.3  # of the statements that have another spelling


def _scaled_apart(writer, statement, later):
    """Scale the product in place or into another fragment, and then add it."""
    head, line = statement.lines[0], statement.lines[-1]
    if not (found := re.fullmatch(r" +(total\d+)\[i, j\] = \1\[i, j\] \+ (.*(part\d+)\[i, j\].*)", line)):
        return None
    total, term, part = found.groups()
    way = writer.spelling_rng.choice(["two loops", "two loops", "one loop", "another fragment"])
    if way == "another fragment":
        part = writer.fragment("scaled", *writer.tiles[part][1]).name
    scales, adds = indented([f"{part}[i, j] = {term}", f"{total}[i, j] += {part}[i, j]"])
    return [head, scales, *[head] * (way != "one loop"), adds]


def _scales_in_shared(writer, statement, later):
    if re.fullmatch(r"scale\d+", statement.writes):
        writer.moved_to_shared.add(statement.writes)


def _exponentials_apart(writer, statement, later):
    """Put the exponentials in a fragment of their own, which the later statements then read."""
    score = statement.writes
    if not score.startswith("score") or "T.exp" not in statement.lines[-1]:
        return None
    powers = writer.fragment("powers", *writer.tiles[score][1]).name
    for each in later:
        each.lines[:] = [re.sub(rf"\b{score}\b", powers, line) for line in each.lines]
    return [statement.lines[0], statement.lines[1].replace(score, powers, 1)]


def _mask_in_fragments(writer, statement, later):
    """Keep a mask's positions in fragments, or its truth values, or both."""
    row, column = f"bx * {writer.band} + i", f"step * {writer.loop.depth} + j"
    head, *rest = statement.lines
    found = re.search(r"(?:T\.if_then_else\(|if )([^,:]*)", rest[0]) if rest and "T.Parallel" in head else None
    if not found or column not in found[1]:
        return None
    way, test, first = writer.spelling_rng.choice(["positions", "truth", "both"]), found[1], []
    for stem, index, size, value in (("query", "i", writer.band, row), ("key", "j", writer.loop.depth, column)):
        if way != "truth" and value in test:
            element = f"{writer.fragment(stem, size, dtype='int32').name}[{index}]"
            first += [f"for {index} in T.Parallel({size}):", f"    {element} = {value}"]
            test = test.replace(value, element)
    if way != "positions":
        element = f"{writer.fragment('mask', writer.band, writer.loop.depth, dtype='bool').name}[i, j]"
        first, test = [*first, head, f"    {element} = {test}"], element
    return [*first, head, rest[0].replace(found[1], test), *rest[1:]]


def respell(writer, body):
    """Change the lines of some statements of a body that is in its final order."""
    for position, statement in enumerate(body):
        for rule in (_scaled_apart, _scales_in_shared, _exponentials_apart, _mask_in_fragments):
            if statement.writes and not statement.is_load and writer.spelling_rng.random() < _SHARE:
                statement.lines[:] = rule(writer, statement, body[position + 1 :]) or statement.lines
