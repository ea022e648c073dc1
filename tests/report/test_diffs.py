"""What counts as a change between two stages."""

import numpy as np
import pytest

from glasstile.kernels.compile import diffs


def changes(before, after):
    """Lines are parted by `|`."""
    texts = (text.replace("|", "\n") + "\n" for text in (before, after))
    return [line for line in diffs.unified(*zip("ab", texts)).splitlines()[2:] if line[0] in "+-"]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("x = 1|y = 2", "x = 1|y = 2", []),
        ("x = 1|y = 2", "x = 1|y = 3", ["-y = 2", "+y = 3"]),
        ("f()|g()", "if c:|  f()|g()", ["+if c:"]),  # indentation that only follows
        ("k:| if c:|  f()| g()", "k:| if c:|  f()|  g()", ["- g()", "+  g()"]),  # a statement that entered a block
        ("i = 1|f(i)", "i = 0|i'2 = 1|f(i'2)", ["+i = 0"]),  # a prime that was renumbered
        ("i = 0|i'2 = 1|f(i)", "i = 0|i'2 = 1|f(i'2)", ["-f(i)", "+f(i'2)"]),  # another variable
        ("a: shared(int8[1])|b: local(int8[1])", "b: local(int8[1])|a: shared(int8[1])", []),
    ],
)
def test_only_what_changed_is_shown(before, after, expected):
    assert changes(before, after) == expected


@pytest.mark.parametrize("seed", range(3))
def test_repetitive_code_gets_a_shortest_diff(seed):
    before, after = ([f"f({each})" for each in row] for row in np.random.default_rng(seed).integers(0, 3, (2, 250)))
    common = [0] * (len(after) + 1)
    for line in before:
        above = common[:]
        for at, other in enumerate(after):
            common[at + 1] = above[at] + 1 if line == other else max(above[at + 1], common[at])
    rows = diffs.compare(before, after)
    kept = [row for row in rows if row.sign == " "]
    assert len(kept) == common[-1] and all(before[row.old] == after[row.new] for row in kept)
    assert [[at for at in side if at is not None] for side in zip(*rows)] == [list(range(250))] * 2


def test_distant_changes_are_hunks_with_their_line_numbers():
    before = "".join(f"f({number})\n" for number in range(1, 21))
    after = before.replace("f(3)\n", "").replace("f(17)\n", "g()\nh()\n")
    headings = [line for line in diffs.unified(("old", before), ("new", after)).splitlines() if line[1] in "-+@"]
    assert headings == ["--- old", "+++ new", "@@ -1,5 +1,4 @@", "@@ -15,5 +14,6 @@"]
