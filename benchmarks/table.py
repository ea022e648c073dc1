"""Writes the results of `race.py` into docs/performance.md, as a table for each suite and a chart.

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
AVERAGED = ("matmul", "attention 4096", "decode")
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


def table(suite, rows):
    columns = [each for each in CONTENDERS if any(each in ratios(row) for row in rows.values())]
    lines = [[HEADINGS[suite], "Peer", "Peer, µs", *(CONTENDERS[each][0] for each in columns)]]
    lines.append(["---"] * len(lines[0]))
    for name, row in rows.items():
        time, peer = min((time, peer) for peer, time in row["peers_us"].items())
        cells = (f"{ratios(row)[each]:.2f}" if each in ratios(row) else "" for each in columns)
        lines.append([name, peer, f"{time:.4g}", *cells])
    averaged = [ratios(row) for name, row in rows.items() if name.startswith(AVERAGED)]
    if suite == "examples" and averaged:
        means = (
            f"**{statistics.geometric_mean(row[each] for row in averaged):.2f}**"
            if all(each in row for row in averaged)
            else ""
            for each in columns
        )
        lines.append(["**Geometric mean of matmul, forward attention and decode**", "", "", *means])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def chart(rows):
    shapes, y = [], 28
    for name, row in rows.items():
        shapes.append(f'<text x="{LEFT - 8}" y="{y + len(row) * BAR / 2 + 4}" text-anchor="end">{escape(name)}</text>')
        for ratio, colour in ((row[key], colour) for key, (_, colour) in CONTENDERS.items() if key in row):
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{ratio * UNIT:.0f}" height="{BAR - 1}" fill="{colour}"/>')
            shapes.append(f'<text x="{LEFT + ratio * UNIT + 4:.0f}" y="{y + BAR - 1}" font-size="9">{ratio:.2f}</text>')
            y += BAR
        y += GAP
    for position, (name, colour) in enumerate(CONTENDERS.values()):
        shapes.append(f'<text x="{10 + 70 * position}" y="16" fill="{colour}" font-weight="bold">{name}</text>')
    shapes.append(f'<path d="M{LEFT + UNIT} 22V{y}" stroke="black" stroke-dasharray="3" opacity=".5"/>')
    shapes.append(f'<text x="{LEFT + UNIT}" y="16" text-anchor="middle">speed of the vendor\'s library</text>')
    width = round(LEFT + 40 + UNIT * max(ratio for row in rows.values() for ratio in row.values()))
    frame = f'xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" font-family="sans-serif" font-size="12"'
    return "\n".join([f"<svg {frame}>", '<rect width="100%" height="100%" fill="white"/>', *shapes, "</svg>\n"])


def main(*paths):
    page = DOCS / "performance.md"
    text = page.read_text("utf-8")
    for suite, rows in read(paths).items():
        old = re.search(rf"(?m)^\| {HEADINGS[suite]} \|.*\n(?:\|.*\n)*", text)
        if not old:
            sys.exit(f"{page} has no table whose first column is {HEADINGS[suite]}")
        text = text.replace(old[0], table(suite, rows))
        if suite == "examples":
            svg = chart({name: ratios(row) for name, row in rows.items()})
            (DOCS / "images" / "performance.svg").write_text(svg, "utf-8")
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
