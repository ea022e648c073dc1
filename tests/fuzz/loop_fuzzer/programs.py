"""A whole program from a seed: its sizes and grid, one or two loops, and the form in which each loop is written."""

import random

from loop_fuzzer import families
from loop_fuzzer.respelling import respell
from loop_fuzzer.writer import Loop, Statement, Writer, indented

_FAMILIES = {
    families.products: 20,
    families.thin: 12.5,
    families.projection: 10,
    families.latent_attention: 8,
    families.block_scaled: 12,
    families.wide_attention: 10.5,
    families.attention: 6.5,
    families.dataflow: 5.5,
    families.quantized: 11,
    families.backward: 2.5,
    families.linear_attention: 1.5,
}
_TWO_WARPGROUPS = {
    families.wide_attention: 1,
    families.attention: 0.4,
    families.block_scaled: 0.9,
    families.projection: 0.9,
    families.backward: 0.7,
}
_PLAINER = (families.wide_attention, families.latent_attention)  # whose optimisations few odd spellings leave
_LEAST_SHARED_BYTES = 60 * 1024  # what every chip has, with some left for the compiler
_HOPPER_SHARED_BYTES = 227 * 1024
_CROWD = 300  # blocks, so that a persistent one on a GPU takes several tiles
_SWITCHES = (*("tma", "warp_specialize") * 3, "wgmma", "async_copy", "multicast", "deepen_rings", "stage_results")
_SPLITS = (*[0] * 7, 2, 4)  # for any family, since a loop that cannot be split must be left alone
# The share of programs in which each is on.
_TOSSED = {"always_alternate_tiles": 0.55, "multicast_small_grids": 0.5, "tma_im2col": 0.9, "always_stream_k": 0.75}
_PTX = 'T.inline_asm("{ .reg .b32 xbar; mov.b32 xbar, 0; }", "")'


def _reordered(writer, body):
    """The statements in another order that keeps their dependences. Usually only the loads move."""
    way, result = writer.pick("as written", "loads first", *["loads late", "loads anywhere"] * 2, "any"), []
    for statement in body:
        earliest = max((at + 1 for at, each in enumerate(result) if statement.must_follow(each)), default=0)
        moves = way == "any" or (statement.is_load and way == "loads anywhere")
        if moves:
            result.insert(writer.rng.randint(earliest, len(result)), statement)
        else:
            result.insert(earliest if statement.is_load and way == "loads first" else len(result), statement)
    if way in ("loads late", "loads anywhere"):
        for statement in [each for each in result if each.is_load and (way == "loads late" or writer.chance(0.5))]:
            at = result.index(statement)
            while at + 1 < len(result) and not result[at + 1].must_follow(statement):
                result[at : at + 2] = result[at + 1], statement
                at += 1
    return result


def _bounds(writer):
    depth, band = writer.loop.depth, writer.band
    stop = f"T.ceildiv(n, {depth})"
    if writer.causal:
        stop = writer.pick(f"T.ceildiv(T.min(n, (bx + 1) * {band}), {depth})", f"(bx + 1) * {band} // {depth}")
    elif writer.chance(0.12):
        stop = f"{writer.tensor('Trips', ('g', 'bands'), 'int32', (0, 5))}[by, bx]"
    if writer.window:
        return [f"T.max(bx * {band} - {writer.window}, 0) // {depth}", stop]
    return [*writer.spelling([], [], ["1"]), stop]


def _header(writer, bounds, pins):
    stages = writer.pick(1, 2, 2, 2, 3, 3, 4)
    if writer.loop.loaded_bytes >= 12 * 1024 and writer.chance(0.17):
        stages = _HOPPER_SHARED_BYTES // writer.loop.loaded_bytes + 1
    bounds, stages = ", ".join(bounds), writer.loop.stages or stages
    if pins:
        return f"for step in T.Pipelined({bounds}, {pins}):"
    forms = (f"T.Pipelined({bounds})", f"T.serial({bounds})", f"T.Pipelined({bounds}, num_stages=0)")
    return f"for step in {writer.spelling(f'T.Pipelined({bounds}, num_stages={stages})', *forms)}:"


def _pins(writer, body):
    """TileLang's `order` and `stage`: every statement in its place, and the loads one or two stages ahead."""
    last = writer.pick(1, 2)
    stage = [0 if each.is_load else last for each in body for line in each.lines if not line.startswith(" ")]
    return f"num_stages={last + 1}, order={list(range(len(stage)))}, stage={stage}"


def _in_two_arms(writer, body):
    """The statements from some point on, in both arms of a branch. One arm may also clamp a product's result."""
    rng = writer.rng
    cut = rng.choice([0, 0, rng.randrange(len(body))])
    head, plain = ([line for each in part for line in each.lines] for part in (body[:cut], body[cut:]))
    other = []
    for statement in body[cut:]:
        other += statement.lines
        if statement.lines[0].startswith("T.gemm") and rng.random() < 0.4:
            name, rows, columns = statement.writes, *writer.tiles[statement.writes][1]
            other += [f"for i, j in T.Parallel({rows}, {columns}):", f"    {name}[i, j] = T.min({name}[i, j], 8)"]
    condition = rng.choice(["step == bx", "step == 0", "step % 2 == 0", "{}[by, step] > 0"])
    if "{}" in condition:
        condition = condition.format(writer.tensor("Side", ("g", 16), "int32", (0, 1)))
    first, second = rng.sample([plain, other], 2)
    return [*head, f"if {condition}:", *indented(first), "else:", *indented(second)]


def _loop_lines(writer):
    loop, bounds = writer.loop, _bounds(writer)
    body, before = _reordered(writer, loop.body), loop.before
    respell(writer, body)
    if writer.chance(writer.oddness / 2):
        body.insert(writer.rng.randint(0, len(body)), Statement(["T.sync_threads()"], None))
    if body[0].is_load and len(bounds) == 1 and "step" in body[0].lines[-1] and writer.chance(writer.oddness / 2):
        first = body.pop(0)  # the user's own prefetch
        if not any(each.writes == first.writes for each in body):
            before = [*before, *(line.replace("step", "0") for line in first.lines)]
            body.append(first._replace(lines=[line.replace("step", "(step + 1)") for line in first.lines]))
        else:
            body.insert(0, first)
    lines = [line for statement in body for line in statement.lines]
    if writer.chance(writer.oddness):
        lines = _in_two_arms(writer, body)
    if writer.chance(writer.oddness / 2):
        counter = writer.name("count")
        before = [*before, f'{counter} = T.alloc_var("int32", init=0)']
        lines = [*(line.replace("step", counter) for line in lines), f"{counter} += 1"]
    if writer.chance(writer.oddness):
        condition = writer.pick("step % 3 != 1", "{}[by, bx, step] != 0", "{}[by, bx, step] > 0")
        if "{}" in condition:
            condition = condition.format(writer.tensor("Keep", ("g", "bands", 16), "int32", (0, 2)))
        skipped = [f"if not ({condition}):", "    continue", *lines]
        lines = skipped if writer.chance(0.25) and "+= 1" not in lines[-1] else [f"if {condition}:", *indented(lines)]
    if writer.chance(writer.oddness / 4):
        leave = [f"if {writer.tensor('Stop', ('g', 16), 'int32', (0, 3))}[by, step] == 0:", "    break"]
        lines = writer.pick([*leave, *lines], [*lines, *leave])
    pins = not writer.oddness and writer.chance(0.02 if loop.stages else 0.1) and _pins(writer, body)
    parts = [bounds]
    if len(bounds) == 1 and writer.chance(0.06):
        parts = [[f"T.min(2, {bounds[0]})"], ["2", bounds[0]]]
    return [*before, *(line for part in parts for line in (_header(writer, part, pins), *indented(lines))), *loop.after]


def _launch(writer, body, dynamic):
    """The `with T.Kernel` statement around `body`, which uses `bx` and `by`."""
    tiles = [
        f'{name} = T.alloc_{"shared" if name in writer.moved_to_shared else scope}({shape}, "{dtype}")'
        for name, (scope, shape, dtype) in writer.tiles.items()
    ]
    bands = f"T.ceildiv(m, {writer.band})" if "m" in dynamic else "bands"
    grid, indices, options = f"{bands}, g", "(bx, by)", ""
    way = writer.spelling("plain", "reversed", "guard", "prelude", "ptx", "swizzle", "heads first", "flat")
    if writer.chance(0.08):
        grid, indices = "workers", "worker"
        loops = (
            [f"for bx, by in T.Persistent([{bands}, g], workers, worker):"],
            [f"for tile in T.serial(worker, {bands} * g, workers):", "    bx = tile // g", "    by = tile % g"],
        )
        body = [*writer.pick(*loops), *indented(body)]
    elif way == "reversed":
        indices, body = "(place, by)", [f"bx = {bands} - 1 - place", *body]
    elif way == "guard":
        grid, body = f"{bands} + 1, g", [f"if bx >= {bands}:", "    T.thread_return()", *body]
    elif way == "prelude":
        options = ', prelude="// no declarations"'
    elif way == "ptx":
        body = ["if HAS_PTX:", f"    {_PTX}", *body]
    elif way == "swizzle":
        body = ["T.use_swizzle(2)", *body]
    elif way == "heads first":
        grid, indices = f"g, {bands}", "(by, bx)"
    elif way == "flat":
        grid, indices, body = f"{bands} * g", "block", ["bx = block // g", "by = block % g", *body]
    return [f"with T.Kernel({grid}, threads={writer.threads}{options}) as {indices}:", *indented([*tiles, *body])]


def _annotation(shape, dtype):
    return f'T.Tensor(({", ".join(map(str, shape))}{"," * (len(shape) == 1)}), "{dtype}")'


def _draft(rng, spelling_rng, family, in_pairs):
    """The program's text, or None if its tiles are too large for some chip. `in_pairs`, its grid suits sm_100a's."""
    two_groups = rng.random() < _TWO_WARPGROUPS.get(family, 0.2)
    band, threads = (128, 256) if two_groups else (64, 128)
    if family in (families.products, families.quantized) and rng.random() < 0.15:
        band, threads = rng.choice([(16, 128), (32, 128), (64, 256), (128, 128)])
    if in_pairs:
        band = 128
    if family is families.block_scaled and two_groups:
        band = rng.choice([128, 256])
    if family is families.projection and two_groups:
        band = rng.choice([128, 128, 64])
    if family is families.latent_attention:
        band, threads = 64, 256
    oddness = rng.choice([0, 0, 0, 0, 0.1, 0.15] if family in _PLAINER else [0, 0, 0, 0.1, 0.2, 0.35])
    dtypes = ["float16"] * 6 + ["bfloat16"] * 2 + ["int8", "float32"] * (family is families.products)
    writer = Writer(rng, spelling_rng, band, threads, rng.choice(dtypes), oddness)
    streams = family is families.thin and writer.chance(0.82)  # its left operand is read once, and all of it
    writer.patches = 0 if in_pairs or streams else 0.9 if family is families.thin else 0.55
    writer.converts = 0.6 * (family not in _PLAINER and not in_pairs and writer.chance(0.19))
    attends = family in (families.attention, families.wide_attention, families.latent_attention)
    is_long = family in (families.block_scaled, families.quantized) and writer.chance(0.9)  # enough to be unrolled
    writer.causal = writer.chance(0.5 if attends or family is families.backward else 0.14 * (not streams | is_long))
    if writer.causal and attends and writer.chance(0.25):
        writer.window = writer.pick(24, 64, 100)
    depth, body = writer.pick(32, 64, 32 if family in (families.latent_attention, families.block_scaled) else 64), []
    second = [writer.pick(families.products, family)] * writer.chance(0.03 if family in _PLAINER else 0.1)
    for each in (family, *second):
        writer.spare = [name for name, (scope, *_) in writer.tiles.items() if scope == "shared" and writer.chance(0.8)]
        writer.loop, writer.policy = Loop(depth), ""
        each(writer)
        body += _loop_lines(writer)
    if writer.shared_bytes() > _LEAST_SHARED_BYTES:
        return None

    bands, heads = writer.pick((1, 1), (2, 1), (2, 1), (1, 2), (2, 2), (3, 1))
    dynamic = writer.pick("", "n", "g", "g", "gn", "m", "m", "mn", "gmn")
    if writer.causal:
        bands, heads = writer.pick((2, 1), (2, 1), (2, 2), (3, 1))
    elif "g" in dynamic or "m" in dynamic:
        bands, heads = writer.pick((2, 2), (2, 2), (bands, heads))
    if in_pairs:
        bands, dynamic = 2, dynamic.replace("m", "")
    trips = writer.pick(1, 2, 3, 4, 5, 6, 7 if bands * heads > 2 else 9)
    if family is families.latent_attention:  # the slowest to simulate, and its ring has two slots
        trips = min(trips, 5)
    if streams:  # only static sizes tell that a tensor is read once
        (bands, heads), dynamic = writer.pick((1, 1), (2, 1), (1, 2), (3, 1)), ""
        trips = writer.pick(5, 6, 7) if depth == 64 else writer.pick(7, 9, 10, 11)
    if is_long:
        trips, dynamic = writer.pick(12, 13, 13), dynamic.replace("n", "")
        bands, heads = (bands, heads) if bands * heads <= 2 or dynamic else (2, 1)
    sizes = {
        "g": heads,
        "m": bands * band - writer.pick(0, 0, 0, 0 if streams else 8, 4 if streams else band - 16 or 8),
        "n": trips * depth - writer.pick(0, 0, 0, 16),
    }
    crowded = {}
    if "g" in dynamic:
        crowded = {"g": _CROWD // bands}
    elif "m" in dynamic and not writer.causal:
        crowded = {"m": sizes["m"] + _CROWD // heads * band}
    launch = _launch(writer, body, dynamic)
    switched_off = {f"gt.{writer.pick(*_SWITCHES)}": False} if writer.chance(0.1) else {}
    split = {"gt.split_k_blocks": blocks} if (blocks := writer.pick(*_SPLITS)) and not is_long else {}
    requests = {f"gt.{name}": writer.chance(share) for name, share in _TOSSED.items()}
    written = (name for name in writer.tensors if name.startswith(("Out", "Sum")))
    # The least L2 of which the kernel writes only a quarter, so that a tensor of a few tiles can be larger.
    l2_bytes = 4 * sum(writer.tensor_bytes(name, sizes | {"bands": bands}) for name in written)
    settings = {
        "SIZES": {name: sizes[name] for name in dynamic},
        "SIZES_ON_GPU": crowded if writer.chance(0.5) else {},
        "RANGES": writer.ranges,
        "OPTIONS": {"gt.fast_math": writer.chance(0.5), **switched_off, **split, **requests},
        "SIMULATOR": {"sm_count": writer.pick(1, 2, 2), "seed": writer.pick(None, rng.randrange(100))},
        "L2_BYTES": None if dynamic else l2_bytes,
        "TOLERANCE": writer.tolerance,
        "HAS_PTX": True,
    }
    # Every dynamic size is in this tensor's shape, so a call needs no sizes by name.
    tensors = {**writer.tensors, **{f"Size_{name}": ((name,), "int8") for name in dynamic}}
    lines = [
        f'"""{family.__name__}"""\n\nimport glasstile.language as T\n',
        *(f"{name} = {value!r}" for name, value in settings.items()),
        *(f'{name} = T.dynamic("{name}")' if name in dynamic else f"{name} = {size}" for name, size in sizes.items()),
        f"bands, workers = (m + {band - 1}) // {band}, {writer.pick(1, 2, 3)}",
        "\n\n@T.prim_func\ndef main(",
        *indented(f"{name}: {_annotation(*tensor)}," for name, tensor in tensors.items()),
        "):",
        *indented(launch),
    ]
    return "\n".join(lines) + "\n"


def generate(seed):
    """The source of a module that defines the kernel `main`, and the constants that `check` runs it with."""
    rng, spelling_rng = random.Random(seed), random.Random(f"spellings {seed}")
    (family,) = rng.choices(list(_FAMILIES), list(_FAMILIES.values()))
    while (source := _draft(rng, spelling_rng, family, family is families.products and seed % 3 != 1)) is None:
        pass
    return source
