"""Launches, and the indices of threads and blocks."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError
from glasstile.language.ops.memory import on_host
from glasstile.language.tracer import limits
from glasstile.language.tracer.extents import sources, to_extent
from glasstile.language.tracer.packing import with_whole_bytes
from glasstile.language.tracer.sharing import counters, serial_loops
from glasstile.language.tracer.tracing import Kind, Launch, check_limit, current, emit, error, launch, located
from glasstile.language.tracer.values import OnlyIndex, Value, public, to_int

DEFAULT_THREADS = 128
_MOST_CLUSTER_BLOCKS = 8  # CUDA programming guide, "Thread Block Clusters": the portable size


def _sizes(given: Any, what: str) -> tuple[int, ...]:
    sizes = tuple(to_int(each, what, least=1) for each in (given if isinstance(given, list | tuple) else (given,)))
    if not 1 <= len(sizes) <= 3:
        raise error("launch", f"{what} has one to three dimensions, not {len(sizes)}")
    return (*sizes, 1, 1)[:3]


class Kernel:
    """`with T.Kernel(*grid, threads=128) as indices:` is one launch."""

    def __init__(
        self,
        *grid: Any,
        threads: Any = None,
        prelude: str | None = None,
        cluster_dims: Any = None,
        name: str | None = None,
        is_cpu: bool = False,
        cpu_num_threads: int | None = None,
    ) -> None:
        tracer = current()
        if tracer.eager is not None:
            tracer.eager.reached_kernel()
        grid = grid or (1,)
        if len(grid) > 3:
            raise error("launch", f"a grid has one to three dimensions, not {len(grid)}")
        if tracer.launch is not None:
            raise error("launch", "a kernel cannot launch another", "close this `with T.Kernel` first")
        extents = on_host(tuple(to_extent(each, "a grid's extent") for each in grid), "a grid")
        for axis, extent, most in zip("xyz", extents, ir.MAX_GRID):
            if isinstance(extent, int):
                check_limit(to_int(extent, "a grid's extent", least=0), most, f"blocks along {axis}")
        block = _sizes((1 if is_cpu else DEFAULT_THREADS) if threads is None else threads, "`threads`")
        check_limit(math.prod(block), ir.MAX_THREADS, "threads in a block")
        check_limit(len(tracer.kernels) + 1, limits.LAUNCHES, "launches in a function")
        self.launch = Launch(tuple(map(ir.as_expr, extents)), block, [prelude] if prelude else [])
        if not isinstance(name, str | None):
            raise error("type", f"the name of a kernel is a string, not {name!r}")
        self.name = name
        if cluster_dims is not None:
            self._set_cluster(_sizes(cluster_dims, "`cluster_dims`"), (*extents, 1, 1))

    def _set_cluster(self, cluster: tuple[int, ...], grid: tuple[Any, ...]) -> None:
        """The blocks of a cluster are launched side by side along x, and work out their indices from their ranks."""
        check_limit(math.prod(cluster), _MOST_CLUSTER_BLOCKS, "blocks in a cluster")
        for axis, blocks, size in zip("xyz", grid, cluster):
            if isinstance(blocks, int) and blocks % size:
                raise error("launch", f"{blocks} blocks do not divide into clusters of {size}")
            if not isinstance(blocks, int) and size > 1 and axis != "x":
                fix = "swap the axes of the grid, so that x has the run-time extent"
                raise error("run_time_value", f"clusters along {axis} need a constant number of blocks there", fix)
        self.launch.cluster, self.launch.options["cluster"] = cluster, math.prod(cluster)

    def __enter__(self) -> Any:
        tracer, rank = current(), len(self.launch.grid)
        self.condition = ir.all_of([block.condition for block in tracer.block.outwards()])
        tracer.launch, self.block = self.launch, tracer.open(Kind.KERNEL)
        tracer.ranges[ir.THREAD] = 0, self.launch.thread_count - 1
        for var, extent, most in zip(ir.BLOCK[:rank], _launched_grid(self.launch), ir.MAX_GRID):
            tracer.ranges[var] = 0, (ir.as_int(extent) or most) - 1
        for promise in tracer.promises:
            emit(promise)
        return OnlyIndex(ir.BLOCK[0]) if rank == 1 else tuple(get_block_bindings())

    def __exit__(self, failure: Any, *_: Any) -> None:
        if failure is not None:
            return
        tracer, opened = current(), self.launch
        body = _with_private_fragments(with_whole_bytes(tracer.close(self.block)))
        tracer.launch = None
        x, y, z = _launched_grid(opened)
        name, taken = self.name or tracer.name, {kernel.name for kernel in tracer.kernels}
        kernel = ir.Kernel(
            f"{name}_{len(tracer.kernels)}" if name in taken else name,
            (ir.select(self.condition, x, 0), y, z),
            opened.thread_count,
            body,
            layout_hints=tuple(opened.layout_hints.items()),
            prelude=_prelude(opened),
            loc=self.block.loc,
            **opened.options,
        )
        _check_own_buffers(kernel, tracer.kernels)
        tracer.kernels.append(kernel)


def _prelude(opened: Launch) -> str:
    """The launch's C source. It sees the threads as the program has them, though a block is launched flat.

    An empty line follows each part, since that may end in a backslash.
    """
    text, (x, y, z) = "\n\n".join(opened.prelude), opened.threads
    if opened.cluster[1:] != (1, 1) and re.search(r"\b(blockIdx|gridDim)\b", text):
        message = "C source cannot read the block's index where clusters extend along y or z"
        raise error("unsupported", message, "pass it the indices of `T.Kernel` as arguments")
    if y * z == 1 or not re.search(r"\b(threadIdx|blockDim)\b", text):
        return text
    index = f"threadIdx.x % {x}, threadIdx.x / {x} % {y}, threadIdx.x / {x * y}"
    macros = f"#define threadIdx (uint3{{{index}}})\n#define blockDim (uint3{{{x}, {y}, {z}}})"
    return f"{macros}\n{text}\n\n#undef threadIdx\n#undef blockDim"


def _launched_grid(opened: Launch) -> tuple[ir.Expr, ...]:
    (x, y, z), (_, along_y, along_z) = (*opened.grid, ir.ONE, ir.ONE)[:3], opened.cluster
    return x * (along_y * along_z), y // along_y, z // along_z


def _check_own_buffers(kernel: ir.Kernel, earlier: list[ir.Kernel]) -> None:
    theirs = {buffer for other in earlier for buffer in other.buffers if buffer.scope is not ir.Scope.GLOBAL}
    if theirs.isdisjoint(kernel.buffers):
        return
    stmt, buffer = next(
        (s, e.buffer) for s in ir.walk(kernel.body) for e in ir.own_effects(s) if e.buffer.root in theirs
    )
    message = f"`{buffer.name}` belongs to an earlier launch, and ended with it"
    raise CompileError("scope", message, stmt.loc, buffer.loc, fix="pass data between launches in a `T.alloc_global`")


def _with_private_fragments(body: ir.Body) -> ir.Body:
    """A fragment that only per-thread code touches, at indices that are the same in every thread, is a local array."""
    tracer = current()
    fragments: dict[ir.Buffer, bool] = {}
    varying = {ir.THREAD}

    def visit(stmts: ir.Body, together: bool) -> None:
        for stmt in stmts:
            varying.update(() if isinstance(stmt, ir.Let) else stmt.defines())
            is_tile = together or (isinstance(stmt, ir.TileOp) and not isinstance(stmt, ir.Fill))
            for effect in ir.own_effects(stmt):
                root = effect.buffer.root
                if root.scope is ir.Scope.FRAGMENT and fragments.setdefault(root, True):
                    looks = isinstance(stmt, ir.Print | ir.Breakpoint)
                    fragments[root] = not is_tile and (looks or all(map(is_uniform, effect.origin or ())))
                    if not is_tile and isinstance(stmt, ir.Store) and stmt.buffer.root is root:
                        stored.setdefault(root, stmt)
            for nested in ir.bodies(stmt):
                visit(nested, is_tile)

    def is_uniform(index: ir.Expr) -> bool:
        variables, roots = sources(index, tracer.definitions)
        return varying.isdisjoint(variables) and all(root.scope is not ir.Scope.LOCAL for root in roots)

    stored: dict[ir.Buffer, ir.Store] = {}
    visit(body, False)
    for root, store in stored.items():
        if root in tracer.reducers and root in ir.roots_read(store):
            message = f"the reducer `{root.name}` can only be updated inside a `T.Parallel` loop"
            raise CompileError("unsupported", message, store.loc, fix="loop over the threads with `T.Parallel`")
    private = {
        root: replace(root, scope=ir.Scope.LOCAL)
        for root in stored
        if fragments[root] and root not in tracer.amendments and math.prod(root.dims) <= limits.LOCAL_ELEMENTS
    }
    return ir.rewrite(ir.replace_buffers(body, private), _fill_as_loops) if private else body


def _fill_as_loops(stmt: ir.Stmt) -> ir.Stmt:
    if not isinstance(stmt, ir.Fill) or stmt.dst.buffer.scope is not ir.Scope.LOCAL:
        return stmt
    at = counters(stmt.dst.shape)
    store = ir.Store(stmt.dst.buffer, stmt.dst.at(at), stmt.value)
    return located(serial_loops(at, stmt.dst.shape, (store,), ir.LoopKind.VECTORIZED)[0], stmt.loc)


def _dimension(dim: Any) -> int:
    axis = to_int(dim, "`dim`")
    if not 0 <= axis < 3:
        raise error("value", f"`dim` is 0, 1 or 2, not {axis}")
    return axis


def get_thread_binding(dim: int = 0) -> Value:
    """The thread's index along x, y or z."""
    threads, axis = launch().threads, _dimension(dim)
    index = ir.THREAD // math.prod(threads[:axis])
    wraps = math.prod(threads[axis + 1 :]) > 1 or (axis > 0 and threads[axis] == 1)
    return Value(index % threads[axis] if wraps else index)


def get_thread_bindings() -> list[Value]:
    return [get_thread_binding(axis) for axis in range(3)]


def get_thread_extent(dim: int = 0) -> int:
    return launch().threads[_dimension(dim)]


def get_thread_extents() -> list[int]:
    return list(launch().threads)


def get_block_binding(dim: int = 0) -> Value:
    """The block's index along x, y or z."""
    cluster, axis, size = launch().cluster, _dimension(dim), get_cluster_size()
    if size == cluster[0]:
        return Value(ir.BLOCK[axis])
    number = ir.BLOCK[axis] if axis else ir.BLOCK[0] // size
    return Value(number * cluster[axis] + ir.BLOCK[0] // math.prod(cluster[:axis]) % cluster[axis])


def get_block_bindings() -> list[Value]:
    return [get_block_binding(axis) for axis in range(len(launch().grid))]


def block_rank_in_cluster() -> Value:
    return Value(ir.BLOCK[0]) % get_cluster_size()


def get_cluster_dims() -> list[int]:
    """The blocks of a cluster along x, y and z."""
    return list(launch().cluster)


def get_cluster_size() -> int:
    return math.prod(get_cluster_dims())


def get_cluster_id(dim: int = 0) -> Value:
    """The cluster's index along x, y or z."""
    return get_block_binding(dim) // get_cluster_dims()[_dimension(dim)]


def get_cluster_ids() -> list[Value]:
    return [get_cluster_id(axis) for axis in range(len(launch().grid))]


def get_cluster_extent(dim: int = 0) -> Any:
    return get_block_extent(dim) // get_cluster_dims()[_dimension(dim)]


def get_cluster_extents() -> list[Any]:
    return [get_cluster_extent(axis) for axis in range(3)]


def get_block_extent(dim: int = 0) -> Any:
    return public((*launch().grid, ir.ONE, ir.ONE)[_dimension(dim)])


def get_block_extents() -> list[Any]:
    return [public(extent) for extent in launch().grid]


def get_sm_count() -> Value:
    """The multiprocessors of the device in use. It may stand in a grid."""
    return Value(ir.SM_COUNT)


def thread_return() -> None:
    """End this thread."""
    if current().in_parallel:
        raise error(
            "inside_parallel", "an iteration of `T.Parallel` is no thread, so it cannot end one", "use `continue`"
        )
    emit(ir.Return())
