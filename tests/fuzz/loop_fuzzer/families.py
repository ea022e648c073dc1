"""The bodies of loops. Each function fills in `writer.loop` with one family of kernels."""

import math

from loop_fuzzer.transfers import load, load_vector, store
from loop_fuzzer.writer import Statement, indented

_HIDDEN = '-T.infinity("float32")'
_BY_ROWS = ", policy=T.GemmWarpPolicy.FullRow"
_TOLERANCES = {"float16": 0.005, "bfloat16": 0.03}


def _finish(writer, *totals):
    for total in totals:
        adds = not writer.tolerance and writer.chance(0.12)
        writer.loop.after += store(writer, total, "band", total.columns, adds)


def _sometimes(writer):
    """Put the last statement under a condition that holds for the whole block."""
    if writer.chance(writer.oddness / 2):
        lines, writes, _ = writer.loop.body.pop()
        condition = writer.pick("step % 2 == 0", "step > 0", "step != bx")
        writer.loop.body.append(Statement([f"if {condition}:", *indented(lines)], writes))


def products(writer):
    """One to five products that share their tiles and accumulators: a matmul, a gated MLP, a QKV projection."""
    count, width = writer.pick(1, 1, 2, 2, 2, 3, 3, 4, 5), writer.pick(32, 64, 64)
    if count == 1:
        width = writer.pick(64, 128)
    lefts, rights, totals = [], [], []

    def some(pool, most, make):
        if not pool or (len(pool) < most and writer.chance(0.6)):
            pool.append(make())
            return pool[-1]
        return writer.pick(*pool)

    for _ in range(count):
        a = some(lefts, 2, lambda: load(writer, "a", "band", "step", writer.chance(0.3), writer.chance(0.15)))
        b = some(rights, 3, lambda: load(writer, "b", "step", width, transposed=writer.chance(0.5)))
        writer.gemm(a, b, some(totals, 3, lambda: writer.accumulator("total", writer.band, width)))
        _sometimes(writer)
    if len(totals) > 1 and writer.chance(0.4):
        gate, value = totals.pop().name, totals[0]
        writer.loop.after += writer.parallel(value, f"{value.name}[i, j] *= T.clamp({gate}[i, j], -1, 2)")
    _finish(writer, *totals)


def _prepared(writer, tile, in_shared):
    """A loaded tile as an operand that the threads compute first: an activation, a norm's gain, or a mask."""
    at = f"{tile.name}[i, j]"
    value = writer.pick(f"T.max({at}, 0)", f"{at} * {at} - 1", f"T.if_then_else(j <= i + step, {at}, 0)", None)
    if value is None:
        value = f"{at} * {writer.tensor('Gain', (16, tile.columns), writer.dtype)}[{writer.pick(0, 'step')}, j]"
    if in_shared and writer.chance(0.2):
        operand = writer.shared("ready", tile.rows, tile.columns)
        writer.assign(operand, value)
        return operand
    held = writer.fragment("held", tile.rows, tile.columns, dtype=writer.dtype)
    writer.assign(held, value)
    if not in_shared:
        return held
    operand = writer.shared("ready", tile.rows, tile.columns)
    writer.say(operand, f"T.copy({held.name}, {operand.name})")
    return operand


def thin(writer):
    """A long product of few columns, as in decoding. Its left operand is read once, and may be larger than L2."""
    width = writer.pick(16, 16, 16, 16, 32)
    a = loaded = load(writer, "a", "band", "step")
    if writer.chance(0.7):
        a = _prepared(writer, a, in_shared=writer.chance(0.2))
    total = writer.accumulator("total", writer.band, width)
    b = load(writer, "b", "step", width, transposed=writer.chance(0.5))
    if writer.chance(0.2):
        b = _prepared(writer, b.T, True).T if b.transposed else _prepared(writer, b, True)
    if a is not loaded and writer.chance(0.1):  # the operand's source changes before the product
        writer.assign(loaded, f"{loaded.name}[i, j] + 1")
    writer.gemm(a, b, total)
    _sometimes(writer)
    _finish(writer, total)


def projection(writer):
    """Rows that are held times each step's weights. The result is stored, or added, in every iteration."""
    width, depth = writer.pick(32, 32, 64), writer.loop.depth
    writer.policy = writer.pick("", _BY_ROWS, ", policy=T.GemmWarpPolicy.FullCol")
    a, b = load(writer, "a", "band", width), load(writer, "b", "step", width, per_head=writer.chance(0.5))
    if writer.chance(0.55):
        b = _prepared(writer, b, in_shared=True)
    out = writer.fragment("out", writer.band, depth)
    writer.gemm(a, b.T, out, fresh=True)
    if writer.chance(0.6):
        writer.assign(out, f"{out.name}[i, j] {writer.pick('+', '*')} {load_vector(writer, 'bias', in_place=0.7)}")
    for _ in range(writer.pick(1, 1, 1, 1, 2)):
        writer.say(None, *store(writer, out, "band", "step", adds=writer.chance(0.2)))
        _sometimes(writer)


def block_scaled(writer):
    """Each step's product is scaled by row and by block before it joins the total."""
    width = writer.pick(32, 64)
    if writer.threads == 256:  # the sums of the widest do not fit in registers, so its product runs in halves
        width = writer.pick(*[256] * 7, 224, 192) * 128 // writer.band
    writer.policy = writer.pick("", _BY_ROWS)
    a = load(writer, "a", "band", "step", per_head=False)
    b = load(writer, "b", "step", width, transposed=True)
    total, part = writer.accumulator("total", writer.band, width), writer.fragment("part", writer.band, width)
    row, dtype = f"bx * {writer.band} + i", writer.pick("float32", "float32", "float16")
    shape, at = writer.pick((("m", 16), f"{row}, step"), *[((16, "m"), f"step, {row}")] * 3)
    by_row = f"{writer.tensor('Scale', shape, dtype)}[{at}]"
    shape, at = writer.pick(
        (("g", 16), "by, step"),
        ((16, 16), "(by % 3 * 40 + j) // 96, step + 1"),
        ((16, 64), "step, (bx % 3 * 24 + j) // 32"),
        ((16, 272), "step, j + by % 3"),
    )
    by_block = f"{writer.tensor('Scale', shape, 'float32')}[{at}]"
    if writer.chance(0.4):
        rows = writer.fragment("scale", writer.band)
        writer.assign(rows, by_row)
        by_row = f"{rows.name}[i]"
    writer.gemm(a, b, part, fresh=True)
    scale = f"{by_row} * {by_block}"
    term = writer.pick(*["{0} * ({1})"] * 4, "T.max({0}, 0) * ({1})", "T.if_then_else(i > j, {0}, {0} * ({1}))")
    writer.assign(total, f"{total.name}[i, j] + {term.format(f'{part.name}[i, j]', scale)}")
    _finish(writer, total)


def quantized(writer):
    """Four-bit weights, scaled by group, as the first operand or the second."""
    depth, dtype, first = writer.loop.depth, writer.dtype, writer.chance(0.6)
    group, width = writer.pick(32, depth, 2 * depth), writer.pick(16, 32, 64)
    size, origin, rows = ("m", f"bx * {writer.band}", writer.band) if first else (width, "0", width)
    if writer.chance(0.3):
        tensor, packed = (
            writer.tensor("W", (size, 1024), "uint4", (0, 15)),
            writer.shared("w", rows, depth, dtype="uint4"),
        )
        nibble = f'T.cast({packed.name}[i, j], "int32")'
    else:
        tensor = writer.tensor("W", (size, 512), "uint8", (0, 255))
        packed = writer.shared("w", rows, depth // 2, dtype="uint8")
        nibble = f'((T.cast({packed.name}[i, j // 2], "int32") >> (j % 2 * 4)) & 15)'
    line = f"T.copy({tensor}[{origin}, step * {packed.columns}], {packed.name})"
    writer.loop.body.append(Statement([line], packed.name, is_load=True))
    wide = writer.pick(dtype, dtype, "float32")
    scale = f"{writer.tensor('Scale', (size, 32), wide)}[{origin} + i, (step * {depth} + j) // {group}]"
    weights = (writer.fragment if writer.chance(0.7) else writer.shared)("weights", rows, depth, dtype=dtype)
    writer.assign(weights, f'T.cast({nibble} - 8, "{wide}") * {scale}')
    total = writer.accumulator("total", writer.band, width)
    if first:
        writer.gemm(weights, load(writer, "x", "step", width, transposed=True), total)
    else:
        writer.gemm(load(writer, "x", "band", "step"), weights.T, total)
    _finish(writer, total)


def _mask(writer):
    """The conditions on `i` and `j` under which a score is seen, and under which it is hidden."""
    row, column = f"bx * {writer.band} + i", f"step * {writer.loop.depth} + j"
    tests = [(f"{column} <= {row}", f"{column} > {row}")] * writer.causal
    if writer.window:
        tests.append((f"{row} - ({column}) < {writer.window}", f"{row} - ({column}) >= {writer.window}"))
    if writer.chance(0.3):
        tests.append((f"{column} < n", f"{column} >= n"))
    return " and ".join(seen for seen, _ in tests), " or ".join(hidden for _, hidden in tests)


def _softmax(writer, score, mix, gain):
    """The running softmax. `gain` is what the scores have yet to be multiplied by."""
    peak, old, shrink, added, mass = (
        writer.fragment(stem, score.rows) for stem in ("peak", "old_peak", "shrink", "added", "mass")
    )
    # Under a window, a row may see nothing in its first tile. Conditions and lengths can do the same.
    start = _HIDDEN if not writer.window and not writer.oddness else -2000
    writer.loop.before += [f"T.fill({peak.name}, {start})", f"T.clear({mass.name})"]
    binary = round(gain * math.log2(math.e), 6)
    power = writer.pick(
        f"T.exp2({{0}} * {binary} - {{1}} * {binary})",
        f"T.exp2(({{0}} - {{1}}) * {binary})",
        "T.exp({0} - {1})" if gain == 1 else f"T.exp(({{0}} - {{1}}) * {gain})",
    )
    writer.say(old, f"T.copy({peak.name}, {old.name})")
    writer.say(peak, f"T.reduce_max({score.name}, {peak.name}, dim=1, clear=False)")
    writer.assign(shrink, power.format(f"{old.name}[i]", f"{peak.name}[i]"))
    writer.assign(score, power.format(f"{score.name}[i, j]", f"{peak.name}[i]"))
    writer.say(added, f"T.reduce_sum({score.name}, {added.name}, dim=1)")
    terms = (f"{each.name}[i]" for each in (mass, shrink, added))
    writer.assign(mass, writer.spelling("{} * {} + {}", "T.fma({}, {}, {})").format(*terms))
    if writer.chance(0.12):
        rescale = f"if {shrink.name}[i] != 1:", f"    {mix.name}[i, j] = {mix.name}[i, j] * {shrink.name}[i]"
        writer.say(mix, *writer.parallel(mix, *rescale))
    else:
        writer.assign(mix, f"{mix.name}[i, j] * {shrink.name}[i]")
    writer.loop.after += writer.parallel(mix, f"{mix.name}[i, j] /= T.max({mass.name}[i], 0.5)")
    writer.tolerance = _TOLERANCES[writer.dtype]


def attention(writer, width=None, latent=False, softmax=0.5):
    """Scores, a mask, a softmax or another function, and a product with the values. MLA's values are its keys."""
    writer.policy, depth = _BY_ROWS, writer.loop.depth
    latent = latent or (not width and writer.chance(0.25))
    width = width or writer.pick(32, 64, 64, 128 if depth == 32 else 64)
    queries = load(writer, "q", "band", width)
    keys = load(writer, "k", "step", width, per_head=not latent)
    score, mix = writer.fragment("score", writer.band, depth), writer.accumulator("mix", writer.band, width)
    kind = "softmax" if writer.chance(softmax) else writer.pick("clamp", "clamp", "costly")
    (seen, hidden), at = _mask(writer), f"{score.name}[i, j]"
    masks_first, gain = bool(seen) and kind == "softmax" and writer.chance(0.4), 0.125
    if masks_first:
        writer.assign(score, f"T.if_then_else({seen}, 0, {_HIDDEN})")
    writer.gemm(queries, keys.T, score, fresh=not masks_first)
    if latent and writer.chance(0.5):
        writer.gemm(load(writer, "q", "band", 32), load(writer, "k", "step", 32, per_head=False).T, score)
    if writer.chance(0.15):
        writer.assign(score, f"{at} + {load_vector(writer, 'bias')}")
    if not masks_first and writer.chance(writer.oddness):
        writer.say(None, *store(writer, score, "band", "step"))
    if kind == "softmax":
        if seen and not masks_first:
            way = writer.pick("select", "if", "hidden", "scaled")
            lines = {
                "select": [f"{at} = T.if_then_else({seen}, {at}, {_HIDDEN})"],
                "if": [f"if {hidden}:", f"    {at} = {_HIDDEN}"],
                "hidden": [f"{at} = T.if_then_else({hidden}, {_HIDDEN}, {at})"],
                "scaled": [f"{at} = T.if_then_else({seen}, {at} * {gain}, {_HIDDEN})"],
            }
            writer.say(score, *writer.parallel(score, *lines[way]))
            gain = 1 if way == "scaled" else gain
        if gain != 1 and writer.chance(0.3):
            writer.assign(score, f"{at} * {gain}")
            gain = 1
        _softmax(writer, score, mix, gain)
        value = at
    else:
        value = f"T.clamp({at}, -4, 4)" if kind == "clamp" else f"T.tanh({at} * {gain}) * 0.125"
        value = f"T.if_then_else({seen}, {value}, 0)" if seen else value
        writer.tolerance = max(writer.tolerance, _TOLERANCES[writer.dtype] * (kind == "costly"))
        if width == 128:  # a decay, as in retention, of a size that keeps the sums exact
            writer.assign(mix, f"{mix.name}[i, j] * (step % 2 * 2 - 1)")
    weights = writer.operand(score, value=value)
    values = keys if latent else load(writer, "v", "step", width, into=keys if writer.chance(writer.oddness) else None)
    writer.gemm(weights, values, mix)
    _finish(writer, mix)


def wide_attention(writer):
    """Attention whose products take longer than its arithmetic, so that two warpgroups gain by ping-pong."""
    attention(writer, 128)


def latent_attention(writer):
    """MLA on 64 rows, which two warpgroups can only divide by columns."""
    writer.loop.stages = writer.pick(*[2] * 19, None)  # with more, the loop is rotated instead
    attention(writer, 128, latent=writer.chance(0.96), softmax=0.98)


def backward(writer):
    """Attention's backward pass: five products, with the keys held and the queries' gradient added atomically."""
    writer.policy, depth, width = writer.pick(_BY_ROWS, _BY_ROWS, ""), writer.loop.depth, writer.pick(32, 64)
    keys, values = load(writer, "k", "band", width), load(writer, "v", "band", width)
    queries, upstream = load(writer, "q", "step", width), load(writer, "do", "step", width)
    score, slope = (writer.fragment(stem, writer.band, depth) for stem in ("score", "slope"))
    for_keys, for_values = (writer.accumulator(stem, writer.band, width) for stem in ("dk", "dv"))
    writer.gemm(keys, queries.T, score, fresh=True)
    weight, (seen, _) = f"T.clamp({score.name}[i, j] - {load_vector(writer, 'lse')}, -1, 2)", _mask(writer)
    writer.assign(score, f"T.if_then_else({seen}, {weight}, 0)" if seen else weight)
    writer.gemm(values, upstream.T, slope, fresh=True)
    writer.gemm(writer.operand(score, value=f"{score.name}[i, j]"), upstream, for_values)
    writer.assign(slope, f"{score.name}[i, j] * T.clamp({slope.name}[i, j] - {load_vector(writer, 'delta')}, -3, 3)")
    writer.gemm(writer.operand(slope, value=f"{slope.name}[i, j]"), queries, for_keys)
    if writer.chance(0.7):
        writer.policy, for_queries = "", writer.fragment("dq", depth, width)
        writer.gemm(writer.operand(slope, True, f"{slope.name}[i, j]").T, keys, for_queries, fresh=True)
        writer.say(None, *store(writer, for_queries, "step", width, adds=True))
    _finish(writer, for_keys, for_values)


def linear_attention(writer):
    """A state that each chunk reads through shared memory and then updates, with a store in every iteration."""
    depth, width = writer.loop.depth, 64
    queries, keys, values = (load(writer, stem, "step", width) for stem in "qkv")
    state = writer.accumulator("state", width, width)
    score, out = writer.fragment("score", depth, depth), writer.fragment("out", depth, width)
    writer.gemm(queries, keys.T, score, fresh=True)
    value = f"T.if_then_else(j <= i, T.clamp({score.name}[i, j], -4, 4), 0)"
    writer.gemm(writer.operand(score, writer.chance(0.5), value), values, out, fresh=True)
    writer.gemm(queries, writer.operand(state, True, f"T.clamp({state.name}[i, j], -32, 32)"), out)
    if writer.chance(0.5):
        writer.assign(state, f"{state.name}[i, j] * {writer.tensor('Decay', ('g', 16), 'float32', (-1, 1))}[by, step]")
    writer.gemm(keys.T, values, state)
    writer.say(None, *store(writer, out, "step", width))
    writer.loop.after += store(writer, state, width, width)


def dataflow(writer):
    """Two to five products in a random graph. A result feeds later products, is stored, or waits for the next step."""
    writer.policy, depth, band = writer.pick(_BY_ROWS, _BY_ROWS, ""), writer.loop.depth, writer.band
    lefts, rights, totals, carried = [load(writer, "a", "band", writer.pick("step", depth))], [], [], None
    if writer.chance(0.25):
        carried = writer.shared("carried", band, depth)
        writer.loop.before.append(f"T.fill({carried.name}, 1)")
        lefts.append(carried)
    count = writer.pick(2, 3, 3, 4, 5)
    for left_to_make in reversed(range(count)):
        if not rights or (len(rights) < 3 and writer.chance(0.6)):
            rights.append(load(writer, "b", "step", depth))
        a, b = writer.pick(lefts[-1], *lefts), writer.pick(rights[-1], *rights)
        b = writer.pick(b, b.T)
        if left_to_make and writer.chance(0.55):
            part = writer.fragment("part", band, depth)
            writer.gemm(a, b, part, fresh=True)
            if writer.chance(0.2):
                writer.say(None, *store(writer, part, "band", "step", adds=writer.chance(0.5)))
            if carried and writer.chance(0.6):
                writer.assign(carried, f"T.clamp({part.name}[i, j], -2, 2)")
            else:
                lefts.append(writer.operand(part))
            continue
        if not totals or (len(totals) < 2 and writer.chance(0.5)):
            totals.append(writer.accumulator("total", band, depth))
        writer.gemm(a, b, writer.pick(totals[-1], *totals))
        _sometimes(writer)
    _finish(writer, *totals)
