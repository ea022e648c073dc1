"""A launch of a kernel that is written in CUDA C++.

Its entry becomes a `__device__` function, which an ordinary launch calls. So it is checked, cached, exported and
ordered among the other launches like any kernel.
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from glasstile import ir
from glasstile.language.library.extern import call_extern
from glasstile.language.ops.kernel import Kernel
from glasstile.language.ops.memory import Pointer, ptr
from glasstile.language.tracer.tracing import current, error, is_dynamic_size
from glasstile.language.tracer.values import Value

_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*[\s\S]*?\*/')
_BRACKETED = r"\((?:[^()]|\([^()]*\))*\)"
_ATTRIBUTES = rf"(?:\s*(?:__(?:launch_bounds|maxnreg)__\s*{_BRACKETED}|void\b|static\b))*"
_ENTRY = re.compile(
    rf'(?=\S)(?:\bextern\s*"C")?{_ATTRIBUTES}\s*\b__global__{_ATTRIBUTES}\s*(?P<name>\w+)\s*(?P<list>{_BRACKETED})'
)


class _Operand(NamedTuple):
    """A parameter of the C function, or something that the traced function can pass for one."""

    name: str
    is_pointer: bool
    value: Any = None


def _text_of(source: Any) -> str:
    if not isinstance(source, str | os.PathLike):
        raise error("type", f"`source_code_or_path` is CUDA source or the path of a file, not {source!r}")
    if isinstance(source, str) and "__global__" in source:
        return source
    try:
        return Path(source).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError):
        raise error("value", "`source_code_or_path` is no file that can be read, and has no `__global__`") from None


def _declared(listed: str) -> list[_Operand]:
    """Return the parameters in the brackets of a C function."""
    parts = [each.strip() for each in re.sub(r"<[^<>]*>|=[^,]*", "", listed[1:-1]).split(",")]
    names = (re.findall(r"\w+", each.partition("[")[0]) for each in parts)
    return [
        _Operand(words[-1], "*" in part or "[" in part) for part, words in zip(parts, names) if words and part != "void"
    ]


def _offered() -> list[_Operand]:
    """Return the function's tensors, and then its scalars and sizes, each in the order of their first appearance."""
    tensors, scalars = [], {}
    for given in current().parameters:
        if isinstance(given, Value):
            scalars[given.expr] = given
            continue
        buffer = given.typed(ir.UINT8) if isinstance(given, ptr) else given.buffer
        tensors.append(_Operand(buffer.name, True, Pointer(ir.Address(buffer, (0,) * len(buffer.shape)))))
        extents = () if buffer.any_shape else map(ir.as_expr, (*buffer.shape, *(buffer.strides or ())))
        scalars |= {x: Value(x) for x in ir.subexpressions(*extents) if isinstance(x, ir.Var) and is_dynamic_size(x)}
    return [*tensors, *(_Operand(repr(each), False, each) for each in scalars.values())]


def _arguments(entry: str, wanted: Sequence[_Operand], offered: Sequence[_Operand]) -> list[Any]:
    """Match by name, or else by position.

    TileLang passes the tensors and then the scalars, each sorted by name. A reader would expect the order of their
    declaration, so positions count only where the two agree.
    """
    for spelling in (str, str.lower):
        named = {(spelling(each.name), each.is_pointer): each.value for each in offered}
        keys = [(spelling(each.name), each.is_pointer) for each in wanted]
        if len(named) == len(offered) and all(key in named for key in keys):
            return [named[key] for key in keys]
    in_order = [each.name for each in sorted(offered, key=lambda each: (not each.is_pointer, each.name))]
    is_alike = [each.is_pointer for each in wanted] == [each.is_pointer for each in offered]
    if is_alike and in_order == [each.name for each in offered]:
        return [each.value for each in offered]
    takes, has = (", ".join("*" * each.is_pointer + each.name for each in side) for side in (wanted, offered))
    message = f"`{entry}` takes ({takes}), and it is not clear which of ({has}) each of those is"
    raise error("parameter", message, "name its parameters after the function's tensors, scalars and sizes")


def CUDASourceCodeKernel(
    *blocks: Any,
    threads: Any = None,
    source_code_or_path: Any,
    entry_name: str = "main_kernel",
    cluster_dims: Any = None,
    prelude: str | None = None,
) -> None:
    """Launch the `__global__` function `entry_name`, with the tensors, scalars and sizes that its parameters name."""
    text = _text_of(source_code_or_path)
    code = _COMMENT_OR_STRING.sub(lambda each: each[1] or " " * len(each[0]), text)  # as long as the text
    entries = list(_ENTRY.finditer(code))
    if not (chosen := [each for each in entries if each["name"] == entry_name]):
        names = ", ".join(dict.fromkeys(each["name"] for each in entries))
        message = f"the source has no `__global__` function {entry_name!r}"
        raise error("value", message, names and f"give one of {names} as `entry_name`")
    if re.search(r"\bextern\s+__shared__", code):
        raise error("unsupported", "this launch has no dynamic shared memory", "give each `__shared__` array its size")
    suffix = f"_{zlib.crc32(text.encode()):08x}"  # two sources of one function may both have a `main_kernel`
    for entry in reversed(entries):  # all of them, so that two launches can share a source
        text = f"{text[: entry.start()]}__device__ inline void {entry['name']}{suffix}{text[entry.end('name') :]}"
    source = "\n\n".join(each for each in (prelude, text) if each)
    with Kernel(*blocks, threads=threads, prelude=source, cluster_dims=cluster_dims, name=entry_name):
        call_extern("void", entry_name + suffix, *_arguments(entry_name, _declared(chosen[-1]["list"]), _offered()))
