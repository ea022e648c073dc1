"""Run a kernel's source with NumPy, one block and one statement at a time. Nothing here imports glasstile.

`T.Parallel` makes one trip, with arrays as its indices. Arithmetic is in float64 or int64, and a store rounds to the
type of its buffer. Only the part of the language that the generator writes is here.
"""

import ast
import contextlib
import functools
import types

import ml_dtypes
import numpy as np


def numpy_dtype(name):
    return np.dtype({"bfloat16": ml_dtypes.bfloat16, "uint4": np.uint8}.get(name, name))


def cast(value, dtype):
    return np.asarray(value).astype(numpy_dtype(dtype)).astype(np.float64 if "float" in dtype else np.int64)


class Buffer:
    """Past its edge a read gives zero, and a write does nothing."""

    def __init__(self, values, dtype):
        self.values, self.dtype = cast(values, dtype), dtype

    def _clipped(self, index):
        index = index if isinstance(index, tuple) else (index,)
        pairs = list(zip(index, self.values.shape, strict=True))
        inside = functools.reduce(np.logical_and, [(each >= 0) & (each < size) for each, size in pairs])
        return tuple(np.minimum(np.maximum(each, 0), size - 1) for each, size in pairs), inside

    def __getitem__(self, index):
        index, inside = self._clipped(index)
        return np.where(inside, self.values[index], 0)[()]

    def __setitem__(self, index, value):
        index, inside = self._clipped(index)
        *index, inside, value = np.broadcast_arrays(*index, inside, cast(value, self.dtype))
        self.values[tuple(each[inside] for each in index)] = value[inside]


class Box:
    """An operand of a tile operation: a whole buffer, slices of one, or the point at which a box starts."""

    def __init__(self, buffer, index=None):
        self.buffer = buffer
        self.index = (slice(None),) * buffer.values.ndim if index is None else np.index_exp[index]
        self.shape = tuple(
            (size if each.stop is None else each.stop) - (each.start or 0)
            for each, size in zip(self.index, buffer.values.shape, strict=True)
            if isinstance(each, slice)
        )

    def _view(self, shape):
        """The elements that lie inside the buffer. They are the first along each dimension of the box."""
        lead = len(self.index) - len(shape)
        starts = [(each.start or 0) if isinstance(each, slice) else each for each in self.index]
        assert min(starts) >= 0
        view = self.buffer.values[(*starts[:lead], *(slice(a, a + n) for a, n in zip(starts[lead:], shape)))]
        return view, tuple(map(slice, view.shape))

    def read(self, shape=None):
        view, inside = self._view(shape or self.shape)
        values = np.zeros(shape or self.shape, view.dtype)
        values[inside] = view
        return values

    def write(self, values):
        view, inside = self._view(values.shape)
        view[...] = cast(values[inside], self.buffer.dtype)


def _copy(src, dst):
    dst.write(src.read(src.shape or dst.shape))


def _atomic_add(dst, src):
    if isinstance(src, Box) and src.shape:
        return dst.write(dst.read(src.shape) + src.read())
    dst.buffer[dst.index] += src.buffer[src.index]


def _gemm(a, b, c, transpose_A=False, transpose_B=False, policy=None, clear_accum=False):
    a, b = (each.read().astype(np.float64) for each in (a, b))
    c.write((a.T if transpose_A else a) @ (b.T if transpose_B else b) + (0 if clear_accum else c.read()))


def _reduce(function, tile, out, dim, clear=True):
    found = function.reduce(tile.values, dim)
    out.values[...] = cast(found if clear else function(found, out.values), out.dtype)


def _allocate(shape, dtype):
    return Buffer(np.full(shape, np.nan if "float" in dtype else 77), dtype)


class _BlockEnds(Exception):
    pass


def _thread_return():
    raise _BlockEnds


class _Language:
    """Stands for `glasstile.language`. `block` is the index of the block that runs, and `grid` the launch's extents."""

    GemmWarpPolicy = types.SimpleNamespace(Square=None, FullRow=None, FullCol=None)

    def __init__(self, sizes):
        self.block, self.grid, self.dynamic = (0, 0, 0), (), sizes.get
        vars(self).update(
            prim_func=lambda function: function,
            Tensor=lambda shape, dtype: (shape, dtype),
            alloc_shared=_allocate,
            alloc_fragment=_allocate,
            alloc_var=lambda dtype, init: init,
            Parallel=lambda *extents: [np.ix_(*map(range, extents)) if extents[1:] else np.arange(*extents)],
            Pipelined=lambda *bounds, **schedule: range(*bounds),
            Persistent=lambda domain, workers, index: list(np.ndindex(*domain))[index::workers],
            serial=range,
            unroll=range,
            copy=_copy,
            gemm=_gemm,
            atomic_add=_atomic_add,
            clear=lambda tile: tile.values.fill(0),
            fill=lambda tile, value: tile.values.fill(value),
            reduce_max=functools.partial(_reduce, np.maximum),
            reduce_sum=functools.partial(_reduce, np.add),
            thread_return=_thread_return,
            cast=cast,
            ceildiv=lambda a, b: -(-a // b),
            fma=lambda a, b, c: a * b + c,
            infinity=lambda dtype: np.inf,
            if_then_else=np.where,
            min=np.minimum,
            max=np.maximum,
            clamp=np.clip,
            exp=np.exp,
            exp2=np.exp2,
            tanh=np.tanh,
            **dict.fromkeys(("sync_threads", "use_swizzle", "inline_asm"), lambda *args, **options: None),
        )

    def Kernel(self, *grid, threads, prelude=None):
        self.grid = grid
        return contextlib.nullcontext(self.block[: len(grid)] if grid[1:] else self.block[0])


def _call(name, *args):
    return ast.Call(ast.parse(name, mode="eval").body, list(args), [])


class _ForArrays(ast.NodeTransformer):
    """Rewrite what Python would not do on arrays: `and`, `or`, a store under `if`, and the operands of a copy."""

    parallel = False

    def visit_Import(self, node):
        return None

    def visit_Call(self, node):
        self.generic_visit(node)
        if ast.unparse(node.func) in ("T.copy", "T.gemm", "T.atomic_add"):
            parts = ((each.value, each.slice) if isinstance(each, ast.Subscript) else (each,) for each in node.args)
            node.args = [
                _call(
                    "Box", buffer, *(ast.Subscript(ast.parse("np.s_").body[0].value, each, ast.Load()) for each in at)
                )
                for buffer, *at in parts
            ]
        return node

    def visit_BoolOp(self, node):
        name = "np.logical_or" if isinstance(node.op, ast.Or) else "np.logical_and"
        return functools.reduce(functools.partial(_call, name), self.generic_visit(node).values)

    def visit_For(self, node):
        self.parallel = ast.unparse(node.iter).startswith("T.Parallel")
        self.generic_visit(node)
        self.parallel = False
        return node

    def visit_If(self, node):
        self.generic_visit(node)
        if not self.parallel:
            return node
        (store,) = node.body
        otherwise = node.orelse[0].value if node.orelse else ast.parse(ast.unparse(store.targets[0])).body[0].value
        return ast.Assign(store.targets, _call("np.where", node.test, store.value, otherwise))


class Reference:
    """`tensors` gives each parameter's shape and type at these sizes."""

    def __init__(self, source, sizes):
        self.language = _Language(sizes)
        names = {"T": self.language, "Box": Box, "np": np}
        exec(compile(ast.fix_missing_locations(_ForArrays().visit(ast.parse(source))), "<reference>", "exec"), names)
        self.main, self.tensors = names["main"], names["main"].__annotations__

    def run(self, arrays):
        """What each tensor holds afterwards. `arrays` stay as they are."""
        buffers = {name: Buffer(arrays[name], dtype) for name, (_, dtype) in self.tensors.items()}

        def run_block(block):
            self.language.block = block
            with contextlib.suppress(_BlockEnds):
                self.main(**buffers)

        run_block((0, 0, 0))
        for block in list(np.ndindex(*self.language.grid))[1:]:
            run_block(block)
        return {name: buffer.values for name, buffer in buffers.items()}
