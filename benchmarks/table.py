"""Writes the results of `race.py` into docs/performance.md, as tables and a chart, and their ranges into README.md.

python benchmarks/table.py RESULTS.jsonl ...
"""

import json
import re
import statistics
import sys
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"
CONTENDERS = {
    "glasstile": ("glasstile", "#1f6feb"),
    "tilelang": ("TileLang", "#d29922"),
    "triton": ("Triton", "#8b949e"),
}
HEADINGS = {"examples": "Workload", "everyday": "Everyday kernel", "specialists": "Specialised kernel"}  # of the tables
README_ROWS = {  # the suite that each sums up, and how the names of its rows begin
    "Matmul, six shapes in fp16 and fp8": ("examples", "matmul"),
    "Attention, forward": ("examples", "attention 4096"),
    "Attention, backward": ("examples", "attention backward"),
    "Convolution": ("examples", "convolution"),
    "Attention, four shapes": ("everyday", "attention"),
    "Matmul, ten shapes and layouts": ("everyday", "product"),
    "Seven that memory bounds": ("everyday", "stream"),
    "Plain attention": ("specialists", "plain attention"),
    "MLA decoding": ("specialists", "MLA"),
    "Matmul in fp8 with block scales": ("specialists", "fp8"),
    "Matmul with int4 weights": ("specialists", "int4"),
}
LONGEST_BAR = 3  # a row with a larger ratio would squeeze the chart, and is only in the table
LEFT, UNIT, BAR, GAP = 230, 190, 9, 8  # pixels; UNIT is a ratio of 1


def read(paths):
    """For each suite, its rows by name. A later file's row replaces an earlier one's."""
    suites = {}
    for path in paths:
        _, *rows = map(json.loads, Path(path).read_text("utf-8").splitlines())
        for row in (each for each in rows if "ratio" in each["contenders"]["glasstile"]):
            suites.setdefault(row["suite"], {})[row["workload"]] = row
    return suites


def ratios(row):
    return {name: each["ratio"] for name, each in row["contenders"].items() if name in CONTENDERS and "ratio" in each}


def cells(line):
    return [each.strip() for each in line.strip().strip("|").split("|")]


def as_lines(rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def find_table(suite, text):
    found = re.search(rf"(?m)^\| {HEADINGS[suite]} \|.*\n(?:\|.*\n)*", text)
    return found[0] if found else sys.exit(f"the manual has no table whose first column is {HEADINGS[suite]}")


def columns_of(table):
    """For each contender in a table of the manual, its column's heading and its ratios by row."""
    header, _, *rows = map(cells, table.splitlines())
    return {
        key: (heading, {row[0]: float(row[at]) for row in rows if row[at] and not row[0].startswith("**")})
        for at, heading in enumerate(header)
        for key, (name, _) in CONTENDERS.items()
        if heading.startswith(name)
    }


def table(suite, rows, old=None):
    """A contender that did not race keeps its column of the `old` table."""
    columns = columns_of(old) if old else {}
    for key, (heading, _) in CONTENDERS.items():
        if raced := {name: ratios(row)[key] for name, row in rows.items() if key in ratios(row)}:
            columns[key] = heading, raced
    lines = [[HEADINGS[suite], "Peer", "Peer, µs", *(heading for heading, _ in columns.values())]]
    lines.append(["---"] * len(lines[0]))
    for name, row in rows.items():
        time, peer = min((time, peer) for peer, time in row["peers_us"].items())
        lines.append(
            [name, peer, f"{time:.4g}", *(f"{by[name]:.2f}" if name in by else "" for _, by in columns.values())]
        )
    means = (
        f"**{statistics.geometric_mean(map(by.get, rows)):.2f}**" if by.keys() >= rows.keys() else ""
        for _, by in columns.values()
    )
    return as_lines([*lines, ["**Geometric mean of all rows**", "", "", *means]])


def with_ranges(readme, manual):
    """The README, with each row of its table of speed as the range of its rows in the manual."""

    def span(columns, key, prefix):
        found = sorted(ratio for name, ratio in columns.get(key, ("", {}))[1].items() if name.startswith(prefix))
        return " to ".join(dict.fromkeys(f"{each:.2f}" for each in found[:1] + found[-1:]))

    for label, (suite, prefix) in README_ROWS.items():
        line, columns = re.search(rf"(?m)^\| {label} \|.*\n", readme)[0], columns_of(find_table(suite, manual))
        spans = (span(columns, key, prefix) for key in ("glasstile", "tilelang"))
        readme = readme.replace(line, as_lines([[*cells(line)[:2], *spans]]))
    return readme


def chart(rows):
    shapes, y = [], 28
    for name, row in rows.items():
        shapes.append(f'<text x="{LEFT - 8}" y="{y + len(row) * BAR / 2 + 4}" text-anchor="end">{escape(name)}</text>')
        for ratio, colour in ((row[key], colour) for key, (_, colour) in CONTENDERS.items() if key in row):
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="{BAR - 1}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + ratio * UNIT + 4:.0f}" y="{y + BAR - 1}" font-size="9">{ratio:.2f}</text>')
            y += BAR
        y += GAP
    raced = (each for key, each in CONTENDERS.items() if any(key in row for row in rows.values()))
    for position, (name, colour) in enumerate(raced):
        shapes.append(f'<text x="{10 + 70 * position}" y="16" fill="{colour}" font-weight="bold">{name}</text>')
    shapes.append(f'<path d="M{LEFT + UNIT} 22V{y}" stroke="black" stroke-dasharray="3" opacity=".5"/>')
    shapes.append(f'<text x="{LEFT + UNIT}" y="16" text-anchor="middle">speed of the vendor\'s library</text>')
    width = round(LEFT + 40 + UNIT * max(ratio for row in rows.values() for ratio in row.values()))
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main(*paths):
    page, readme = DOCS / "performance.md", DOCS.parent / "README.md"
    text = page.read_text("utf-8")
    for suite, rows in read(paths).items():
        old = find_table(suite, text)
        text = text.replace(old, table(suite, rows, old))
    columns = columns_of(find_table("examples", text))
    drawn = (name for name, ratio in columns["glasstile"][1].items() if ratio <= LONGEST_BAR)
    bars = {name: {key: by[name] for key, (_, by) in columns.items() if name in by} for name in drawn}
    (DOCS / "images" / "performance.svg").write_text(chart(bars), "utf-8")
    page.write_text(text, "utf-8")
    readme.write_text(with_ranges(readme.read_text("utf-8"), text), "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
