"""A whole program from a seed: a Python file with the kernel `main`, and what to call it with."""

import dataclasses
import math

from fuzzer import chains, products
from fuzzer.control import statements
from fuzzer.writer import Counter, Writer
from glasstile.passes.context import Options

_SWITCHES = [each.name for each in dataclasses.fields(Options) if each.default and each.name != "implicit_barriers"]
_ROUND = [4, 8, 16, 16, 32, 32, 64, 64, 128, 256]
_ODD = [1, 2, 3, 5, 6, 7, 12, 17, 20, 24, 33, 40, 48, 63, 65, 96, 100, 130, 192, 300]
_CROWD = 150  # blocks: more than an H100 has multiprocessors


def _layout_hints(w, tiles):
    for tile in tiles:
        if len(tile.shape) != 2 or not w.chance(0.06):
            continue
        rows, columns = tile.shape
        if tile.scope == "shared":
            maps = ["[j, i]", f"[i * {columns + w.choice([1, 4, 8])} + j]", f"[i, (i + j) % {columns}]"]
            layout = w.choice(
                [f"T.Layout({tile.shape}, lambda i, j: {each})" for each in maps]
                + [f"T.make_swizzled_layout({tile.name})"]
            )
        else:
            owner = w.choice([f"i * {columns} + j", f"j * {rows} + i", "i", "j // 2"])
            layout = f"T.Fragment({tile.shape}, forward_thread_fn=lambda i, j: ({owner}) % {len(w.threads)})"
        w.allocations.append(f"T.annotate_layout({{{tile.name}: {layout}}})")


def _launch(w, crowded):
    family = w.choices([None, products.matmul, products.attention, chains.chain], [64, 13, 10, 13])[0]
    if family:
        threads = w.choice([128] * 4 + [256] * 5 + [384] * 2 + [w.choice([32, 64, 96, 160, 192, 100])])
        grid, w.tidiness = (
            w.choice([(1,), (2,), (3,), (2, 2), (2, 3), (3, 2), (6,), (2, 1, 3)]),
            w.choice([1, 1, 1, 0.7]),
        )
    else:
        threads = w.choice(
            [32, 64, 64, 128, 128, 128, 256] if w.chance(0.65) else [1, 7, 24, 33, 48, 96, 100, 160, 192, 384]
        )
        grid, w.tidiness = w.choice([(1,), (1,), (1,), (2,), (2,), (3,), (2, 2)]), w.choice([0, 0.5, 1])
        w.extents = [w.choice(w.choice([_ROUND, _ROUND, _ODD])) for _ in range(w.randint(2, 3))]
    in_pairs = family is products.matmul and w.chance(0.3)  # on sm_100a, that takes 128 rows and a known, even grid
    if in_pairs:
        threads, grid = 256, (2, 2)
    if crowded:
        grid = (*grid[:2], *[1][len(grid) - 1 :], _CROWD // math.prod(grid[:2]) * w.randint(1, 2))
    w.threads, w.blocks = range(threads), [Counter(name, count) for name, count in zip(("bx", "by", "bz"), grid)]
    w.lines, w.allocations, w.scopes = [], ["tx = T.get_thread_binding()"], [[]]
    if w.chance(0.15):
        w.allocations.append(f'T.use_swizzle({w.randint(1, 4)}, order="{w.choice(["row", "column"])}")')
    if family:
        family(w)
    else:
        w.source().unread = True
        statements(w, w.randint(1, 4))
    w.write_unread()
    _layout_hints(w, w.tiles)
    dynamic = w.randrange(len(grid)) if w.chance(0.6 if family else 0.2) and not in_pairs else None
    shown = [w.size(count) if axis == dynamic else count for axis, count in enumerate(grid)]
    names = ", ".join(each.name for each in w.blocks)
    header = f"with T.Kernel({', '.join(map(str, shown))}, threads={threads}) as {f'({names})' if grid[1:] else names}:"
    return [header, *(f"    {line}" for line in (*w.allocations, *w.lines))]


def generate(seed, crowded=False):
    """The source for a seed. A `crowded` grid makes persistent blocks take several tiles on a real GPU."""
    w = Writer(seed)
    body = [line for _ in range(1 + w.chance(0.02)) for line in _launch(w, crowded)]
    options = {f"gt.{each}": False for each in _SWITCHES if w.chance(0.05)}
    options |= {"gt.fast_math": True} if w.chance(0.4) else {}
    head = [
        "import glasstile.language as T",
        "",
        f"SIZES = {w.sizes}",
        f"OFFSETS = {w.offsets}",
        f"OPTIONS = {options}",
    ]
    head += [f'{name} = T.dynamic("{name}")' for name in w.dynamic]
    signature = ["", "", "@T.prim_func", "def main(", *(f"    {each}," for each in w.params), "):"]
    return "\n".join([*head, *signature, *(f"    {line}" for line in body), ""])
