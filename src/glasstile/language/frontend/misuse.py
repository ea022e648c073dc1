"""Python's complaints about the tracer's objects, put in the words of the language."""

from __future__ import annotations

import re
from typing import Any

from glasstile.language.ops.loops import Loop, misplaced_loop
from glasstile.language.ops.memory import TensorType, ptr
from glasstile.language.ops.pointers import PointedTile
from glasstile.language.tracer.absent import misspelling_of
from glasstile.language.tracer.buffers import Handle, Slice
from glasstile.language.tracer.dtypes import NarrowType, VectorType, dtype
from glasstile.language.tracer.tracing import error
from glasstile.language.tracer.values import Value
from glasstile.language.tracer.vectors import Vector

_OF_TILES = "index it in a `T.Parallel` loop, or give it to a function of `T`; it has `.shape` and `.dtype`"
_OF_TYPES = "it has `.bits`, `.bytes` and `.as_torch()`, and calling it makes a value"
# What each class is to the user, and what can be done with one.
_KINDS: dict[type, tuple[str, str]] = {
    Value: ("a run-time value", "use the operators and the functions of `T` on it; to count up to it, use `T.serial`"),
    Handle: ("a buffer", _OF_TILES),
    Slice: ("a slice", _OF_TILES),
    PointedTile: ("a tensor at a computed address", _OF_TILES),
    Vector: ("a vector", "take its lanes with `T.extract_lane`"),
    Loop: ("a run-time loop", "put it directly in a `for` statement"),
    TensorType: ("a tensor's type", "annotate a parameter with it; a new buffer is a `T.alloc_shared` or its kin"),
    ptr: ("a `T.ptr`", "give it a shape with `T.make_tensor`"),
    **dict.fromkeys((dtype, NarrowType, VectorType), ("a data type", _OF_TYPES)),
}
_REWORDED = {
    r"'(\w+)' object has no attribute '(\w+)'.*": "{0} has no `.{1}`",
    r"'(\w+)' object is not (?:iterable|reversible)|cannot unpack non-iterable (\w+) object": "{0} is not iterable",
    r"'(\w+)' object (?:is not subscriptable|does not support item \w+)": "{0} cannot be indexed",
    r"'(\w+)' object is not callable": "{0} cannot be called",
    r"'(\w+)' object does not support the context manager protocol.*": "{0} cannot head a `with` block",
    r"object of type '(\w+)' has no len\(\)": "{0} has no length",
}
_INNER_FUNCTION = re.compile(r"^(\w+\.<locals>\.)+|\.__(init|new)__(?=\(\))")


def _described() -> dict[str, tuple[str, str]]:
    """By the name of each of those classes, and of their subclasses."""
    found, pending = {}, list(_KINDS.items())
    for kind, words in pending:
        found[kind.__name__] = words
        subclasses: list[type] = kind.__subclasses__()
        pending += [(each, words) for each in subclasses]
    return found


def check_iterable(items: Any, where: str) -> None:
    """Refuse what has items only when the kernel runs, or none. `where` names the construct that asks for them."""
    if isinstance(items, Loop):
        raise misplaced_loop(f"{where}: ")
    if isinstance(items, Value | Handle | Slice):
        noun, fix = next(words for kind, words in _KINDS.items() if isinstance(items, kind))
        raise error("type", f"{where}: {noun} is not iterable", fix)


def in_users_words(failure: Exception) -> tuple[str, str, str] | None:
    """The kind, the message and the fix, if Python's own message names one of the tracer's classes."""
    if not isinstance(failure, TypeError | AttributeError):
        return None
    text, classes, owner = str(failure), _described(), getattr(failure, "obj", None)
    if owner is not None and not isinstance(owner, tuple(_KINDS)):
        return None
    mention = re.compile(rf"'({'|'.join(classes)})'( object)?|\b(?:not|non-iterable) ({'|'.join(classes)})\b")
    if (named := mention.search(text)) is None:
        plain = _INNER_FUNCTION.sub("", text)
        return None if plain == text else ("python", f"{type(failure).__name__}: {plain}", "")
    noun, fix = classes[named[1] or named[3]]
    if owner is not None and (near := misspelling_of(str(getattr(failure, "name", "")), dir(owner))):
        fix = f"did you mean `.{near}`?"
    for pattern, wording in _REWORDED.items():
        if found := re.fullmatch(pattern, text):
            return "type", wording.format(noun, found[found.lastindex or 0]), fix
    reworded = mention.sub(lambda each: "not " * bool(each[3]) + classes[each[1] or each[3]][0], text)
    return "type", reworded, fix
