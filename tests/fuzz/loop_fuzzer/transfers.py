"""Loads and stores of tiles, in the ways that people write them.

An axis of a tile is "band" (the block's rows), "step" (the loop's tile), or a number: a width that is there whole.
"""

from loop_fuzzer.writer import Statement, indented

_PAGE = 32


def _axis(writer, axis):
    """The tensor's extent, the tile's origin and the tile's extent."""
    if axis == "band":
        return "m", f"bx * {writer.band}", writer.band
    if axis == "step":
        return "n", f"step * {writer.loop.depth}", writer.loop.depth
    return axis, "0", axis


def _box(writer, tensor, head, origins, extents):
    if writer.chance(0.5):
        return f"{tensor}[{head}{', '.join(origins)}]"
    spans = (":" if origin == "0" else f"{origin} : {origin} + {extent}" for origin, extent in zip(origins, extents))
    return f"{tensor}[{head}{', '.join(spans)}]"


def _element(tensor, head, origins):
    return (
        f"{tensor}[{head}{', '.join(at if origin == '0' else f'{origin} + {at}' for origin, at in zip(origins, 'ij'))}]"
    )


def _patches(writer, origin, depth):
    """An element of a convolution's patches, in one to three dimensions. Some of its taps lie past the edges."""
    rng = writer.rng
    pixel, rounds, places, sides = f"({origin} + i)", rng.choice([1, 2]), [], []
    tap = f"step // {rounds}"
    for _ in range(rng.choice([1, 2, 2, 2, 3])):
        outputs, taps = rng.choice([3, 4, 5, 8]), rng.randint(1, 3)
        stride, gap, pad = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2]), rng.randint(0, 2)
        places.insert(0, f"{pixel} % {outputs} * {stride} + {tap} % {taps} * {gap} - {pad}")
        sides.insert(0, outputs * stride + rng.randint(-1, 2))
        pixel, tap = f"{pixel} // {outputs}", f"{tap} // {taps}"
    image = writer.tensor(
        "Image", (rng.choice([1, 3, 9]), *sides, depth * rounds - rng.choice([0, 0, 16])), writer.dtype
    )
    if writer.chance(0.12):  # near misses: a mirrored image, a clamped edge, and a place that moves with the channel
        places[0] = writer.pick("3 - ({})", "T.max({}, 0)", "{} + j // 16").format(places[0])
    return f"{image}[{pixel}, {', '.join(places)}, step % {rounds} * {depth} + j]"


def load(writer, stem, rows, columns, per_head=True, transposed=False, into=None):
    """A shared tile of a new tensor. It is loaded in the loop if an axis is "step", and else before it."""
    if transposed:
        return load(writer, stem, columns, rows, per_head).T
    sizes, origins, extents = zip(_axis(writer, rows), _axis(writer, columns))
    tile, head = into or writer.shared(stem, *extents), "by, " * per_head
    dtype = writer.dtype
    if "step" in (rows, columns) and writer.chance(writer.converts):
        dtype = writer.pick(*(each for each in ("float32", "float32", "float16", "int8") if each != dtype))
    is_image = (rows, columns) == ("band", "step") and writer.chance(writer.patches)
    tensor = None if is_image else writer.tensor(stem.upper(), ("g",) * per_head + sizes, dtype)
    odd = ("elements", "gather", "looked up", "halves", *["pages"] * 3 * (rows == "step" and extents[0] > _PAGE))
    way = "copy" if writer.chance(0.5) else writer.spelling("copy", *odd)
    if is_image:
        lines = writer.parallel(tile, f"{tile.name}[i, j] = {_patches(writer, origins[0], extents[1])}")
    elif way == "elements":
        lines = writer.parallel(tile, f"{tile.name}[i, j] = {_element(tensor, head, origins)}")
    elif way == "gather":
        table = writer.tensor("Rows", sizes[:1], "int32", (0, 70))
        column = "j" if origins[1] == "0" else f"{origins[1]} + j"
        lines = writer.parallel(tile, f"{tile.name}[i, j] = {tensor}[{head}{table}[{origins[0]} + i], {column}]")
    elif way == "pages":
        table, count = writer.tensor("Pages", (32,), "int32", (0, 3)), extents[0] // _PAGE
        source = f"{tensor}[{head}{table}[step * {count} + page] * {_PAGE}, {origins[1]}]"
        part = f"{tile.name}[page * {_PAGE} : (page + 1) * {_PAGE}, :]"
        lines = [f"for page in T.{writer.pick('unroll', 'serial')}({count}):", f"    T.copy({source}, {part})"]
    elif way == "looked up" and "step" in (rows, columns):
        table = writer.tensor("Order", (16,), "int32", (0, 3))
        origins = [each.replace("step", f"{table}[step]") for each in origins]
        lines = [f"T.copy({_box(writer, tensor, head, origins, extents)}, {tile.name})"]
    elif way == "halves":
        half = extents[0] // 2
        lines = [
            f"T.copy({tensor}[{head}{origins[0]} + {at}, {origins[1]}], {tile.name}[{at} : {at + half}, :])"
            for at in (0, half)
        ]
    else:
        lines = [f"T.copy({_box(writer, tensor, head, origins, extents)}, {tile.name})"]
    if "step" in (rows, columns):
        writer.loop.body.append(Statement(lines, tile.name, is_load=True))
        writer.loop.loaded_bytes += writer.size_bytes(tile.name)
        if writer.chance(writer.oddness / 2):
            _add_hazard(writer, tile)
    else:
        writer.loop.before += lines
    return tile


def _add_hazard(writer, tile):
    """Give the tile that was just loaded a further use, which its slots in a ring of several would get wrong."""
    loop, name, fill = writer.loop, tile.name, f"T.fill({tile.name}, 1)"
    way, load = writer.pick("kept", "else", "changed", "read after", "recurrence", "recurrence"), loop.body[-1]
    if way == "kept":
        loop.before.append(fill)
        loop.body[-1] = load._replace(lines=["if step % 2 == 0:", *indented(load.lines)])
    elif way == "else":
        loop.body[-1] = load._replace(lines=["if step != 1:", *indented(load.lines), "else:", *indented([fill])])
    elif way == "changed":
        writer.assign(tile, f"T.max({name}[i, j], -1)")
    elif way == "read after":
        out = writer.tensor("Out", ("g", "bands", tile.rows, tile.columns), writer.dtype)
        loop.before.append(fill)
        loop.after.append(f"T.copy({name}, {out}[by, bx, :, :])")
    else:  # through global memory: a step loads what an earlier one stored
        chain, distance = (
            writer.tensor("Sum", ("g", "bands", 4, tile.rows, tile.columns), writer.dtype),
            writer.pick(1, 2),
        )
        loop.body[-1] = load._replace(lines=[f"T.copy({chain}[by, bx, step % 4, :, :], {name})"])
        later = f"{chain}[by, bx, (step + {distance}) % 4, i, j]"
        writer.say(None, *writer.parallel(tile, f"{later} = -{name}[i, j]"))


def load_vector(writer, stem, in_place=0.5):
    """An expression in `j` for one value of each column of the step: read in place, or copied to a tile first."""
    tensor, depth = writer.tensor(stem.capitalize(), ("g", "n"), "float32"), writer.loop.depth
    if writer.chance(in_place):
        return f"{tensor}[by, step * {depth} + j]"
    tile = writer.shared(stem, depth, dtype="float32")
    line = f"T.copy({tensor}[by, step * {depth} : (step + 1) * {depth}], {tile.name})"
    writer.loop.body.append(Statement([line], tile.name, is_load=True))
    return f"{tile.name}[j]"


def store(writer, tile, rows, columns, adds=False):
    """The lines that store a fragment in a new tensor, or add it atomically to one that blocks share."""
    sizes, origins, extents = zip(_axis(writer, rows), _axis(writer, columns))
    wide = writer.tiles[tile.name][2]
    dtype = wide if adds or wide == "int32" or writer.chance(0.4) else writer.dtype
    way = writer.pick("copy", "copy", "staged", "elements", writer.spelling("copy", "bias", "update"))
    lead, head = ("g",), "by, "
    if not adds and "band" not in (rows, columns):
        lead, head = ("g", "bands"), "by, bx, "
    updates = way == "update" and "band" in (rows, columns)
    tensor = writer.tensor("Sum" if adds or updates else "Out", lead + sizes, dtype)
    box, element = _box(writer, tensor, head, origins, extents), _element(tensor, head, origins)
    move = "T.atomic_add({1}, {0})" if adds else "T.copy({0}, {1})"
    if way == "staged" and writer.shared_bytes() <= 32768 and tile.rows * tile.columns <= 8192:
        staged = writer.shared("staged", *extents, dtype=dtype)
        return [f"T.copy({tile.name}, {staged.name})", move.format(staged.name, box)]
    if way in ("copy", "staged"):
        return [move.format(tile.name, box)]
    value = f"{tile.name}[i, j]"
    if adds:
        return writer.parallel(tile, f"T.atomic_add({element}, {value})")
    if way == "bias":
        value = f"T.max({value} + {writer.tensor('Bias', extents[1:], wide)}[j], 0)"
    return writer.parallel(tile, f"{element} {'+=' if updates else '='} {value}")
