"""Products, reductions and scans of tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import Any, NoReturn

from glasstile import ir
from glasstile.language.ops import maths
from glasstile.language.ops.copies import copy, fill, for_each
from glasstile.language.ops.loops import grid
from glasstile.language.ops.memory import alloc_var, allocate
from glasstile.language.ops.sync import to_barrier
from glasstile.language.tracer.absent import lacking
from glasstile.language.tracer.buffers import Element, Handle, Slice, static_region, to_buffer, to_element, to_region
from glasstile.language.tracer.dtypes import as_dtype, narrow_type
from glasstile.language.tracer.narrow import widened
from glasstile.language.tracer.sharing import counters, serial_loops
from glasstile.language.tracer.tracing import Kind, current, emit, error, here, settled
from glasstile.language.tracer.values import Value, as_term, may_wrap_and_win, public, to_condition, to_int, to_term
from glasstile.language.tracer.vector_buffers import check_no_lanes

_REDUCERS = ("sum", "max", "min", "bitand", "bitor", "bitxor")


class GemmWarpPolicy(IntEnum):
    """How the warps split the result of a product. It changes layouts, not values."""

    Square = 0
    FullRow = 1
    FullCol = 2

    __getattr__ = lacking({"to_prime_factors": "factor the number in Python"})

    @classmethod
    def from_warp_partition(cls, m_warp: int, n_warp: int) -> GemmWarpPolicy:
        """The policy that is nearest to so many warps along the rows and along the columns."""
        return {(True, False): cls.FullRow, (False, True): cls.FullCol}.get((m_warp > 1, n_warp > 1), cls.Square)

    def is_square(self) -> bool:
        return self is GemmWarpPolicy.Square

    def is_full_row(self) -> bool:
        return self is GemmWarpPolicy.FullRow

    def is_full_col(self) -> bool:
        return self is GemmWarpPolicy.FullCol

    def compute_warp_partition(self, *args: Any, **keywords: Any) -> NoReturn:
        fix = "choose the warps of an emitter yourself; `T.gemm` chooses its own"
        raise error("unsupported", "glasstile has no `GemmWarpPolicy.compute_warp_partition`", fix)


def matrix(operand: Any, name: str) -> ir.Region:
    check_no_lanes(operand)
    region = static_region(operand if name == "C" else widened(operand), f"{name} of a product")
    if len(region.extents) < 2 or any(extent != 1 for extent in region.extents[:-2]):
        message = f"{name} of a product must be a matrix in its last two dimensions, but has extents {region.extents}"
        raise error("shape", message)
    if region.buffer.scope not in (ir.Scope.FRAGMENT, ir.Scope.SHARED):
        fix = "copy it to a `T.alloc_shared` or a `T.alloc_fragment` first"
        raise error(
            "type",
            f"`{region.buffer.name}` is in {region.buffer.scope.value} memory, where a product cannot use it",
            fix,
        )
    return region


def _check_types(a: ir.DType, b: ir.DType, c: ir.DType) -> None:
    if a != b and not (a.bits == b.bits == 8 and a.is_float == b.is_float):
        raise error("dtype", f"the operands of a product must have one type, not {a} and {b}", "cast one with `T.copy`")
    if ir.FLOAT8_E8M0 in (a, b):
        raise error("dtype", f"{ir.FLOAT8_E8M0} is for scales, and has no product", "scale the operands or the result")
    if ir.BOOL in (a, c) or (a.is_float and not c.is_float) or c.bits == 8:
        fix = f"make the result {'float32' if a.is_float else 'int32'}"
        raise error("dtype", f"a product of {a} cannot accumulate in {c}", fix)


def product_of(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool,
    transpose_B: bool,
    policy: Any,
    clear_accum: Any,
    mbar: Any = None,
    paired: bool = False,
) -> ir.Gemm:
    """Return the product, with its wait. `mbar` and `paired` are for a result in tensor memory."""
    a, b, c = matrix(A, "A"), matrix(B, "B"), matrix(C, "C")
    if paired and not c.buffer.root.tensor_memory:
        raise error(
            "type", f"the result `{c.buffer.name}` of two blocks must be in tensor memory", "use `T.alloc_tmem`"
        )
    if not c.buffer.root.tensor_memory and c.buffer.scope is not ir.Scope.FRAGMENT:
        raise error("type", f"the result `{c.buffer.name}` must be a fragment", "use `T.alloc_fragment`")
    if c.buffer.root in (a.buffer.root, b.buffer.root):
        raise error("race", f"`{c.buffer.name}` is both an operand and the result", "copy it to another fragment")
    _check_types(a.buffer.dtype, b.buffer.dtype, c.buffer.dtype)
    m, k = a.extents[-2:][:: -1 if transpose_A else 1]
    depth, n = b.extents[-2:][:: -1 if transpose_B else 1]
    if k != depth or (m, n * 2 if paired else n) != c.extents[-2:]:
        message = f"a {m} x {k} matrix times a {depth} x {n} one does not give `{c.buffer.name}`, {c.extents[-2:]}"
        halves = "; in 2CTA mode, with `use_2cta`, each block's B is half as wide as the result" * paired
        fix = f"check the shapes, and `transpose_A` and `transpose_B`{halves}"
        raise error("shape", message, fix, caught_as=AssertionError)
    if policy not in list(GemmWarpPolicy):
        raise error("value", f"`policy` is a member of `T.GemmWarpPolicy`, not {policy!r}")
    split, clear = ir.WarpPolicy(GemmWarpPolicy(policy).name), settled("clear", to_condition(clear_accum))
    operands = a, b, c, bool(transpose_A), bool(transpose_B), split, clear
    if not c.buffer.root.tensor_memory:
        return ir.Gemm(*operands)
    if ir.Scope.FRAGMENT in (a.buffer.scope, b.buffer.scope):
        raise error("type", "this product reads no fragment", "copy A to a `T.alloc_tmem`, or B to a `T.alloc_shared`")
    if b.buffer.root.tensor_memory or (a.buffer.root.tensor_memory and transpose_A):
        raise error("type", "only A can be in tensor memory, and it cannot be transposed there")
    return ir.TensorMemoryGemm(*operands, barrier=None if mbar is None else to_barrier(mbar), paired=paired)


def _product(wait: bool) -> Callable[..., None]:
    def gemm(
        A: Any,
        B: Any,
        C: Any,
        transpose_A: bool = False,
        transpose_B: bool = False,
        policy: GemmWarpPolicy = GemmWarpPolicy.Square,
        clear_accum: Any = False,
        k_pack: int = 1,
        wg_wait: int = 0,
        annotations: Any = None,
        mbar: Any = None,
    ) -> None:
        """`C += op(A) @ op(B)`, or `C = ...` where `clear_accum` holds. `mbar` is for tensor memory only."""
        wg_wait = wg_wait if isinstance(wg_wait, int) else 0  # TileLang has `annotations` in this place
        product = product_of(A, B, C, transpose_A, transpose_B, policy, clear_accum, mbar)
        if product.c.buffer.root.tensor_memory and (wg_wait or not wait):
            raise error("type", "`T.wait_wgmma` waits for no result in tensor memory", "use `T.tcgen05_gemm`")
        emit(replace(product, wait=wait and wg_wait == 0))
        if wait and wg_wait > 0:
            wait_wgmma(wg_wait)

    return gemm


gemm, wgmma_gemm = _product(wait=True), _product(wait=False)


def wait_wgmma(id: int = 0) -> None:
    """Wait until at most that many products are in flight."""
    emit(ir.WaitGemm(to_int(id, "the number of pending products", least=0)))


def warpgroup_wait(num_mma: int) -> None:
    wait_wgmma(num_mma)


def axis_of(operand: Any, region: ir.Region, dim: Any) -> int:
    """`dim` counts all dimensions of a buffer, and the sliced ones of a slice."""
    axes = getattr(operand, "sliced", range(len(region.extents)))
    axes = axes[:-1] if getattr(operand, "has_lanes", False) else axes
    axis = to_int(dim, "`dim`")
    if len(axes) <= axis < len(region.extents):
        return axis
    if not -len(axes) <= axis < len(axes):
        raise error("value", f"`dim` is {axis}, but `{operand!r}` has {len(axes)} dimensions")
    return axes[axis]


def _on_chip(operand: Any) -> Any:
    """A 4-bit tile is read through the bytes that hold its values there."""
    return operand if getattr(operand, "is_packed", False) else widened(operand)


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """Reduce one dimension into `out`, in its type. With `clear=False`, the old `out` is one more term."""
    op = str(reduce_type).removeprefix("bit")
    if op not in ir.COMBINERS:
        raise error("value", f"there is no reduction {reduce_type!r}", f"use one of {', '.join(ir.COMBINERS)}")
    source, target = static_region(_on_chip(buffer), "what is reduced"), static_region(out, "the result")
    axis = axis_of(_on_chip(buffer), source, dim)
    rest = tuple(extent for each, extent in enumerate(source.extents) if each != axis)
    if tuple(extent for extent in rest if extent != 1) != target.shape:
        message = f"reducing dimension {axis} of {source.extents} gives {rest}, but `{out!r}` has {target.extents}"
        raise error("shape", message)
    if op in ("and", "or", "xor") and (source.buffer.dtype.is_float or target.buffer.dtype.is_float):
        given_types = f"{source.buffer.dtype} into {target.buffer.dtype}"
        raise error("dtype", f"`T.reduce_bit{op}` needs an integer dtype on both sides, and this is {given_types}")
    to_int(batch, "`batch`", least=1)
    # TileLang has `annotations` in the place of `nan_propagate`, and takes that flag from them too.
    given = (each.get("nan_propagate") if isinstance(each, Mapping) else each for each in (nan_propagate, annotations))
    stmt = ir.Reduce(op, _as_terms(op, source, target.buffer.dtype), target, axis, bool(clear), any(given))
    if source.buffer.scope is target.buffer.scope is ir.Scope.LOCAL:
        return _reduce_privately(stmt)
    check_on_chip(source, target)
    emit(stmt)


def _as_terms(op: str, source: ir.Region, dtype: ir.DType) -> ir.Region:
    """The source, or where a plain cast would change the order or the magnitudes, a copy of it in `dtype`."""
    loses_sign = op.startswith("abs") and dtype.kind == "uint" and source.buffer.dtype.kind in ("int", "float")
    if not loses_sign and not may_wrap_and_win(op, source.buffer.dtype, dtype):
        return source
    per_thread = source.buffer.scope is ir.Scope.LOCAL
    scope = ir.Scope.LOCAL if per_thread else ir.Scope.FRAGMENT
    terms = ir.Region.whole(ir.Buffer(f"{source.buffer.name}_terms", dtype, source.extents, scope, loc=here()))

    def body(at: Sequence[ir.Expr]) -> ir.Body:
        value: ir.Expr = ir.Load(source.buffer, source.at(at))
        if loses_sign:  # widened first, since the least integer has no magnitude in its own type
            value = ir.op("abs", value if value.dtype.is_float else ir.cast(value, ir.INT64))
        return (ir.Store(terms.buffer, terms.at(at), as_term(op, value, dtype)),)

    for_each(source.shape, per_thread, body)
    return terms


def check_on_chip(*regions: ir.Region) -> None:
    for buffer in (region.buffer for region in regions):
        if buffer.scope not in (ir.Scope.FRAGMENT, ir.Scope.SHARED):
            message = f"`{buffer.name}` is in {buffer.scope.value} memory, but this works on fragments and shared tiles"
            raise error("type", message, "go through a `T.alloc_fragment`, with `T.copy`")


def _reduce_privately(stmt: ir.Reduce) -> None:
    source, target, op = stmt.src, stmt.dst, ir.COMBINERS[stmt.op]
    dtype, at = target.buffer.dtype, counters(source.extents)
    if stmt.clear:
        start = ir.identity(stmt.op, dtype)
        fill(Slice(target, ()), start)
    kept = target.at([at[axis] for axis in source.axes if axis != stmt.dim])
    term = maths.cast(ir.Load(source.buffer, [start + index for start, index in zip(source.origin, at)]), dtype)
    term, old = (abs(term) if stmt.op.startswith("abs") else term), ir.Load(target.buffer, kept)
    value = ir.op(op, old, term.expr)
    if stmt.nan_propagate and dtype.is_float:
        value = ir.select(ir.op("isnan", old) | ir.op("isnan", term.expr), old + term.expr, value)
    emit(serial_loops(at, source.extents, (ir.Store(target.buffer, kept, value),))[0])


def _reduction(op: str) -> Callable[..., None]:
    def apply(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, op, dim, clear, batch, nan_propagate, annotations)

    apply.__name__ = apply.__qualname__ = f"reduce_{op}"
    apply.__doc__ = reduce.__doc__
    return apply


reduce_sum, reduce_max, reduce_min = map(_reduction, ("sum", "max", "min"))
reduce_abssum, reduce_absmax = map(_reduction, ("abssum", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def _quantifier(op: str) -> Callable[[Any], Value]:
    def apply(buffer: Any) -> Value:
        """Each thread looks at all the elements, and tests them against zero."""
        region = to_region(buffer, "what is tested")
        result, loop = alloc_var("bool", op == "and"), grid(1, *map(public, region.shape), 1)
        _, *at, _ = loop.open([])
        element = Element(region.buffer, region.at([each.expr for each in at]))
        result.store(ir.op(op, result.expr, to_condition(element)))
        loop.close()
        return Value(settled("found", result.expr))

    return apply


any_of, all_of = map(_quantifier, ("or", "and"))


def _scan(op: str) -> Callable[..., None]:
    def apply(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
        """An inclusive scan, in place without `dst`."""
        source = static_region(src, "what is scanned")
        target = source if dst is None else static_region(dst, "the result")
        if source.shape != target.shape:
            raise error("shape", f"`{src!r}` has shape {source.shape}, but `{dst!r}` has {target.shape}")
        check_on_chip(source, target)
        emit(ir.Scan(op, _as_terms(op, source, target.buffer.dtype), target, axis_of(src, source, dim), bool(reverse)))

    apply.__name__ = apply.__qualname__ = f"cum{op}"
    return apply


cumsum, cummax = map(_scan, ("sum", "max"))


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Handle:
    """A fragment whose elements any iterations of parallel loops may update."""
    if op not in _REDUCERS:
        raise error("value", f"there is no reducer {op!r}", f"use one of {', '.join(_REDUCERS)}")
    if replication not in (None, "all", "none"):
        raise error("value", f'`replication` is "all" or "none", not {replication!r}')
    if op.startswith("bit") and as_dtype(dtype).is_float:
        message = f"a bitwise reducer needs an integer dtype, not {as_dtype(dtype)}"
        raise error("dtype", message, caught_as=AssertionError)
    if narrow_type(dtype):
        raise error("dtype", f"a reducer cannot accumulate in the sub-byte dtype {dtype}", "reduce in a wider type")
    handle = allocate("reducer", shape, dtype, "local.fragment")
    current().reducers[handle.buffer] = ir.COMBINERS[op.removeprefix("bit")]
    return handle


def _operation(buffer: ir.Buffer) -> str:
    if buffer not in current().reducers:
        raise error("type", f"`{buffer.name}` is not from `T.alloc_reducer`")
    return current().reducers[buffer]


def reducer_init(reducer: Any, init: Any = None) -> None:
    buffer = to_buffer(reducer, "a reducer")
    fill(reducer, ir.identity(_operation(buffer), buffer.dtype) if init is None else init)


def reducer_update(target: Any, value: Any) -> None:
    element = to_element(target, "the target of an update")
    repeats = any(block.kind is Kind.LOOP for block in current().block.outwards())
    if element.buffer in current().reducers and element.buffer not in current().written and not repeats:
        raise error("value", f"`{element.buffer.name}` is updated before T.reducer_init has given it a value")
    op = _operation(element.buffer)
    element.store(ir.op(op, element.expr, to_term(op, value, element.buffer.dtype)))


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None) -> None:
    """Make the result readable, in `dst` if there is one. Each parallel loop has already combined its own terms."""
    _operation(buffer := to_buffer(reducer, "a reducer"))
    if (count := math.prod(buffer.dims)) % to_int(batch, "`batch`", least=1):
        raise error("value", f"the {count} elements of `{buffer.name}` make no whole batches of {batch}")
    if dst is not None:
        copy(reducer, dst)
