"""What to say of a name that the language does not have."""

from __future__ import annotations

import difflib
import re
from collections.abc import Sequence

from glasstile.diagnostics import CompileError
from glasstile.language.tracer.tracing import here

# TileLang's names, whose spelling would not lead to what replaces them.
_INSTEAD = {
    r"tcgen05_.*|.*_tmem|.*blockscaled.*|clc_.*": "it is for Blackwell only; use `T.gemm` into a `T.alloc_fragment`",
    r"WS[A-Z].*|ws_op|annotate_ws_schedule": "`T.Pipelined` schedules by itself, and `T.ws` by hand",
    r".*TileScheduler": "loop with `T.Persistent`",
    r"(ld|st)[gs]\d+|\w+\dx\d+|float4.*x\d+|Ramp|Broadcast|Shuffle": "move vectors with `T.vectorized` or `T.copy`",
    r"(add|sub|mul|fma|max|min|abs)2": "write the operation on single elements; the compiler pairs them",
    r"ptx_\w*mma.*|ptx_ldmatrix|.*mfma.*|.*wgmma_desc.*|mma_\w+": "use `T.gemm`, `T.wgmma_gemm` or `T.inline_asm`",
    r"tma_(load|gather|scatter).*|create_tma_descriptor|copy_cluster": "use `T.tma_copy` or `T.copy`",
    r"Var": "a size is a `T.dynamic`, and a parameter that a macro assigns to is a `T.Ref`",
    r"dyn": 'write `T.dynamic("m")`',
    r"inline|meta_class": "decorate each method that holds statements with `T.macro`",
    r"make_tensor_from_addr": "use `T.make_tensor`",
    r"cluster_(arrive|wait).*": "use `T.cluster_sync`",
    r"s?block|reads|writes|launch_thread|func_attr": "it is TVMScript; use `T.Tensor` and `T.Kernel`",
    r"float\d_e\w+": "keep the bits in uint8, and decode them with >> and `T.reinterpret`",
}


class UnknownName(CompileError, AttributeError):
    """An `AttributeError` too, so that `hasattr` works."""


def unknown_name(name: str, known: Sequence[str]) -> UnknownName:
    fixes = [fix for pattern, fix in _INSTEAD.items() if re.fullmatch(pattern, name)]
    fixes += [f"the nearest name is `T.{near}`" for near in difflib.get_close_matches(name, known, 1, cutoff=0.5)]
    fixes.append("docs/language.md lists every name")
    return UnknownName("unknown_name", f"glasstile has no `T.{name}`", here(), fix=fixes[0])
