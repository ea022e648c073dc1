"""What to say of a name that the language does not have."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from glasstile.diagnostics import CompileError
from glasstile.language.tracer.tracing import here

_PRODUCTS = "use `T.gemm`, `T.wgmma_gemm` or `T.inline_asm`"
# From a pattern of TileLang's names to what replaces them.
_TILELANG = {
    r"(ptx_)?tcgen05_\w+|TCGEN05\w+|\w+_tmem|(alloc_tcgen05|make_blockscaled)_\w+|\w+SM120|tma_load_2sm|\w+_umma_\w+": (
        "it is for Blackwell only; use `T.gemm`, `T.tcgen05_gemm` or `T.gemm_blockscaled`"
    ),
    r"ptx_\w*mma\w+|\w*mfma\w*|\w*wmma\w*|mma_(fill|store)": _PRODUCTS,
    r"wgmma_mma|get_ldmatrix_offset|ds_read_\w+": _PRODUCTS,
    r"tvm_(b?mma_sync|(load|store)_matrix_sync|fill_fragment)|\w+IntrinEmitter\w*|WGMMA\w+": _PRODUCTS,
    r"(alloc|initialize|increase|compute)_(w?gmma_|tcgen05_)?desc\w*": _PRODUCTS,
    r"ptx_cp_async_bulk": "use `T.tma_copy` or `T.copy`",
    r"create_barriers|ptx_(init|wait|cp_async)_barrier\w*": "use `T.alloc_barrier`, `T.barrier_wait` and their kin",
    r"call_kernel": "use `T.CUDASourceCodeKernel`",
    r"WSInstr": "a role's steps are `T.WSOpRef` and `T.WSSync`",
    r"[A-Z_]+_TIR_EXPORTS": "every dialect has the same names here; `hasattr` tells which",
    r"sblock_alloc_buffer": "use `T.alloc_buffer`",
    r"Let|(get|has)_let_value": "assign the value to a name",
    r"Range": "a slice's `.region` has a `.min` and an `.extent` for each dimension",
    r"KernelLaunchFrame|WarpSpecializeFrame": "ask `T.get_thread_binding`, `T.get_block_extent` and their kin",
    r"call_intrin": "call the function of that name in `T`, or use `T.call_extern`",
    r"dyn": 'write `T.dynamic("m")`',
    r"env_thread": 'give its name to `T.launch_thread`, as in "threadIdx.x"',
    r"axis|init|where|iter_var|IterVar|block_name_suffix_context": "it is TVMScript; write loops in a `T.Kernel`",
    r"arg|func_name|func_ret|ret|buffer_var|void|target": "it is TVMScript; write a `T.prim_func` with annotations",
    r"index_map": "use a `T.Layout`, or a plain function",
    r"validate_gemm_ab_dtypes": "`T.gemm` checks its operands itself",
    r"vector(low|high|combine)": "use `T.Shuffle`",
    r"tvm_tuple": "use a Python tuple",
    r"Reduce|ProducerLoad": "use `T.reduce_sum` and its kin",
    r"(tvm_)?call_c?packed\w*|anylist_\w+|tvm_(stack|struct|throw)_\w+|TVMBackend\w+|lookup_param|isnullptr": (
        "it is for TVM's host code; do that in Python, around the call of the kernel"
    ),
    r"Call|CallEffectKind|call_llvm_\w+|llvm_\w+": "use `T.call_extern` or `T.inline_asm`",
    r"vscale|get_active_lane_mask": "it is for CPUs with scalable vectors; use `T.vectorized`",
    r"q_multiply_shift\w*": "multiply in int64, and shift",
    r"(start|end)_profile_intrinsic": "time the kernel with `kernel.get_profiler()`",
    r"float\d_e\dm\d[a-z\d]*": "keep the bits in uint8, and decode them with >> and `T.reinterpret`",
}
# Names from Triton, PyTorch and CUDA.
_HABITS = {
    r"where|select": "write `T.if_then_else(condition, a, b)`",
    r"load|store|gather|scatter": "index the tensor, as in `X[rows[i], j]`, or move a box with `T.copy`",
    r"dot|matmul|mm|mma": "use `T.gemm`",
    r"program_id|block_idx|blockIdx": "`with T.Kernel(...) as block:` gives the block's index",
    r"thread_idx|threadIdx|tid": "use `T.get_thread_binding`",
    r"num_programs": "use `T.get_block_extent`",
    r"arange": "loop with `T.Parallel`",
    r"range|static_range": "loop with `T.serial` or `T.unroll`",
    r"zeros|ones|full": "use `T.alloc_fragment`, then `T.fill`",
    r"maximum|fmaxf?": "use `T.max`",
    r"minimum|fminf?": "use `T.min`",
    r"clip": "use `T.clamp`",
    r"sum|mean|reduce_mean": "use `T.reduce_sum`",
    r"argmax": "use `T.reduce_argmax`",
    r"argmin": "use `T.reduce_argmin`",
    r"argsort": "use `T.sort`, with `indices`",
    r"silu|swish": "write `x * T.sigmoid(x)`",
    r"relu": "write `T.max(x, 0)`",
    r"gelu": "write `0.5 * x * (1 + T.erf(x * 0.5**0.5))`",
    r"atomic_sub": "use `T.atomic_add` with the negated value",
    r"atomic_xchg|atomic_exch": "use `T.atomic_exchange`",
    r"_*syncthreads|barrier|debug_barrier": "use `T.sync_threads`",
    r"trans|permute": "use `T.transpose`",
}
_LONG_WORD = 5  # below this, one letter more or less makes another word, as in `sign` and `sin`


class UnknownName(CompileError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


class Missing:
    """Stands for a name of TileLang's that glasstile lacks. Using it is an error that says what to write instead.

    Libraries import at their top, and mention in annotations and tables, what only one of their options needs.
    """

    def __init__(self, name: str, fix: str) -> None:
        self._name, self._fix = name, fix

    def __repr__(self) -> str:
        return f"<{self._name}, which glasstile lacks>"

    def _refuse(self, *args: Any, **keywords: Any) -> NoReturn:
        raise CompileError("unsupported", f"glasstile has no `{self._name}`", here(), fix=self._fix)

    __call__ = __bool__ = __iter__ = __len__ = __contains__ = __index__ = __float__ = __fspath__ = _refuse
    __enter__ = __exit__ = __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __lt__ = __le__ = __gt__ = __ge__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> Missing:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def _itself(self, other: Any) -> Missing:
        return self

    __getitem__ = __or__ = __ror__ = _itself  # in annotations

    def __instancecheck__(self, instance: object) -> bool:
        return False

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        """A class may derive from it. Making an object of that class is the use."""
        return (type("Missing", (), {"__new__": staticmethod(self._refuse)}),)


def fix_for(name: str, fixes: Mapping[str, str] = _TILELANG) -> str:
    """Return the advice of the first pattern that `name` fits, or nothing."""
    return next((fix for pattern, fix in fixes.items() if re.fullmatch(pattern, name)), "")


def lacking(fixes: Mapping[str, str], noun: str = "") -> Callable[[Any, str], Any]:
    """Return a `__getattr__` that explains each missing attribute. `fixes` are for those that TileLang's class has."""

    def explain(self: Any, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return self.__getattribute__(name)  # raises again, also what a property raised
        known = [each for each in dir(self) if not each.startswith("_") and not hasattr(str, each)]
        near = misspelling_of(name, known)
        fix = fix_for(name, fixes) or (f"did you mean `.{near}`?" if near else f"it has {', '.join(known)}")
        raise UnknownName("unsupported", f"glasstile has no `{noun or type(self).__name__}.{name}`", here(), fix=fix)

    return explain


def _is_slip(typed: str, meant: str) -> bool:
    """Whether they differ by case, underscores, the order of their words, or one slip of the fingers."""
    if sorted(typed.lower().split("_")) == sorted(meant.lower().split("_")):
        return True
    a, b = sorted((each.lower().replace("_", "") for each in (typed, meant)), key=len)
    at = next((at for at, pair in enumerate(zip(a, b)) if pair[0] != pair[1]), len(a))
    if a == b or a == b[:at] + b[at : at + 2][::-1] + b[at + 2 :]:
        return True
    if at == len(a) > _LONG_WORD + 1 and len(typed) > len(meant):  # it goes on, as `reduce_maximum` does
        return True
    if a == b[:at] + b[at + 1 :]:
        return len(a) >= _LONG_WORD or b[at] == b[at - 1]
    return len(a) == len(b) > _LONG_WORD and a[at + 1 :] == b[at + 1 :]


def misspelling_of(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that was surely meant, if any. One that only looks alike would mislead."""
    slips = (each for each in known if _is_slip(name, each))
    return min(slips, key=lambda each: abs(len(each) - len(name)), default=None)


def unknown_name(name: str, known: Iterable[str]) -> UnknownName:
    near = misspelling_of(name, known)
    fix = fix_for(name, _HABITS) or fix_for(name) or (near and f"did you mean `T.{near}`?")
    return UnknownName("unknown_name", f"glasstile has no `T.{name}`", here(), fix=fix or "see docs/language.md")
