"""From the text of an inline assembly statement to a flat list of instructions (PTX ISA, "Syntax").

The parser knows no instruction. An operand that it cannot read stays `Opaque`, which only the simulator minds.
"""

from __future__ import annotations

import ast
import operator
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import field
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from glasstile.diagnostics import CompileError
from glasstile.diagnostics.frozen import frozen


@frozen
class Name:
    """An operand such as `%0`, a register, a label or `_`. `scope` is the block that declares it, or 0."""

    text: str
    scope: int = 0
    negated: bool = field(default=False, compare=False)


@frozen
class Literal:
    """`bits` is set on `0f...` and `0d...`, which give a float by its encoding."""

    value: int | float
    bits: tuple[int, int] | None = None  # the width and the encoding


@frozen
class Vector:
    items: tuple[Operand, ...]


@frozen
class Pair:
    """Two results, written `d|p`."""

    items: tuple[Operand, ...]


@frozen
class Memory:
    base: Operand
    offset: Operand


@frozen
class Opaque:
    text: str


Operand: TypeAlias = Name | Literal | Vector | Pair | Memory | Opaque


class Statement(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Name | None
    text: str


class Snippet(NamedTuple):
    """`declared` maps a scope and a name to the declaration's words; a name such as `r<4>` is spelt out."""

    statements: tuple[Statement, ...]
    declared: dict[Name, str]
    labels: dict[Name, int]  # the statement that follows each


OUTERMOST = 1  # the scope of what is declared outside all braces
_MAX_DECLARED = 4096
_IDENTIFIER = r"(?:%%|[A-Za-z_$])[\w$]*"
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_ESCAPE = re.compile(r"(?<![\w$])\$(\d+)|\$\{(\d+)\}|%(\d+)|(%=|\$\{:uid\})|(\$\$)|%%?([A-Za-z_][\w$]*<?|)", re.ASCII)
_COMPILERS_REGISTER = re.compile(r"(r|rs|rd|rq|f|fd|h|hh|p)(\d+|<)")
OPERAND = re.compile(r"%%|%(\d+)")  # in normalised text
_NAME = re.compile(rf"(!?) ?(%\d+|{_IDENTIFIER}(?:\.[xyz])?)", re.ASCII)
_LABEL = re.compile(rf"({_IDENTIFIER}) ?:(?!:)", re.ASCII)
_STATEMENT = re.compile(rf"(?:@ ?(!? ?(?:%\d+|{_IDENTIFIER})) )?([a-z][\w.:]*)(?![\w.:])(.*)", re.ASCII)
_DECLARATION = re.compile(rf"((?:\.\w+\b(?: \d+)? ?)+)({_IDENTIFIER}.*)", re.ASCII)
_DECLARED_NAME = re.compile(rf"({_IDENTIFIER}) ?(?:< ?(\d{{1,9}}) ?>|(\[.*|=.*))?", re.ASCII)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


def _unparsable(problem: str, text: str) -> CompileError:
    fix = "write instructions as `opcode operand, operand;`, with balanced brackets"
    return CompileError("ptx_syntax", f"the PTX does not parse: {problem}", notes=[f"at: {shown(text)}"], fix=fix)


def shown(text: str) -> str:
    """Return normalised text as a message should quote it."""
    return text.replace("%%", "%")[:120]


def _unescaped(found: re.Match[str]) -> str:
    if number := found[1] or found[2] or found[3]:
        return f"%{int(number[:9])}"
    if found[4] or found[5]:  # braces keep labels apart, so they need no unique suffix
        return "$" if found[5] else ""
    # A declared `%r1` would hide the C compiler's own `%r1`, which may be one of the operands.
    return "%%" + "own_" * bool(_COMPILERS_REGISTER.fullmatch(found[6])) + found[6]


def normalised(text: str) -> str:
    """Return one line without comments, in which operands are `%0` and every other percent sign is doubled."""
    text = " ".join(_ESCAPE.sub(_unescaped, _COMMENT.sub(" ", text)).split())
    if stray := re.search(r"[^ -~]|[\\`'#]", text):
        raise _unparsable(f"it contains the character {stray[0]!r}", text[max(stray.start() - 20, 0) :])
    return text


def _split(text: str, separator: str) -> Iterator[str]:
    """Return the pieces between the separators that stand outside all brackets."""
    expected: list[str] = []
    start = 0
    for position, character in enumerate(text):
        if character in _CLOSERS:
            expected.append(_CLOSERS[character])
        elif character in ")]}" and (not expected or expected.pop() != character):
            raise _unparsable(f"`{character}` closes nothing", text)
        elif character == separator and not expected:
            yield text[start:position].strip()
            start = position + 1
    if expected:
        raise _unparsable(f"a `{expected[-1]}` is missing", text)
    yield text[start:].strip()


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.UAdd: operator.pos, ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.Invert: operator.invert, ast.LShift: lambda value, count: value << min(count, 64),
}  # fmt: skip


def _folded(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](_folded(operand))
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_folded(left), _folded(right))
    raise ValueError(node)


def _literal(text: str) -> Literal | None:
    """Evaluate a number, or a constant expression in the operators that mean the same in PTX and in Python."""
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text):
        raw = bytes.fromhex(text[2:])
        return Literal(struct.unpack(">f" if len(raw) == 4 else ">d", raw)[0], (8 * len(raw), int(text[2:], 16)))
    words = re.findall(r"[\w.]+(?:(?<=[\d.][eE])[-+]\d+)?", text)
    number = r"(0[xX][0-9a-fA-F]+|0[bB][01]+|\d+)U?|(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
    if not re.fullmatch(r"[-+*&|^~<()\w. ]{1,200}", text) or not all(re.fullmatch(number, word) for word in words):
        return None
    python = re.sub(r"(?<![\w.])(?<![eE][-+])0(\d+)(?![\w.])", r"0o\1", text.replace("U", ""))
    try:
        return Literal(_folded(ast.parse(python, mode="eval").body))
    except (SyntaxError, ValueError, TypeError, KeyError, OverflowError):
        return None


class _Parser:
    def __init__(self) -> None:
        self.scopes = [OUTERMOST]
        self.opened = OUTERMOST
        self.declared: dict[Name, str] = {}
        self.labels: dict[Name, int] = {}
        self.pending: list[tuple[str, tuple[int, ...]]] = []  # instructions wait until every label is known

    def read(self, text: str) -> Snippet:
        while text := text.lstrip():
            if text[0] == "{":
                self.opened += 1
                self.scopes.append(self.opened)
                text = text[1:]
            elif text[0] == "}":
                if self.scopes.pop() == OUTERMOST:
                    raise _unparsable("`}` closes nothing", text)
                text = text[1:]
            elif label := _LABEL.match(text):
                self.labels[self.new_name(label[1], text)] = len(self.pending)
                text = text[label.end() :]
            elif ";" not in text:
                raise _unparsable("a `;` is missing", text)
            else:
                statement, _, text = text.partition(";")
                self.statement(statement.strip())
        if len(self.scopes) > 1:
            raise _unparsable("a `}` is missing", self.pending[-1][0] if self.pending else "{")
        return Snippet(tuple(self.instruction(*each) for each in self.pending), self.declared, self.labels)

    def new_name(self, text: str, statement: str) -> Name:
        name = Name(text, self.scopes[-1])
        if name in self.declared or name in self.labels:
            raise _unparsable(f"`{shown(text)}` is declared twice", statement)
        return name

    def statement(self, text: str) -> None:
        if not text.startswith("."):
            self.pending += [(text, tuple(self.scopes))] * bool(text)
        elif declaration := _DECLARATION.fullmatch(text):
            words = declaration[1].replace(" ", "")
            for each in _split(declaration[2], ","):
                found = _DECLARED_NAME.fullmatch(each)
                if not found or int(found[2] or 0) > _MAX_DECLARED:
                    raise _unparsable(f"`{shown(each)}` cannot be declared", text)
                for suffix in map(str, range(int(found[2]))) if found[2] else [""]:
                    self.declared[self.new_name(found[1] + suffix, text)] = words + (found[3] or "")
        elif not text.startswith(".pragma"):
            raise _unparsable("this is no declaration", text)

    def instruction(self, text: str, scopes: tuple[int, ...]) -> Statement:
        found = _STATEMENT.fullmatch(text)
        if not found:
            raise _unparsable("this is no instruction", text)
        pieces = _split(found[3], ",") if found[3].strip() else ()
        guard = self.name(found[1], scopes) if found[1] else None
        return Statement(found[2], tuple(self.operand(each, scopes, text) for each in pieces), guard, shown(text))

    def name(self, text: str, scopes: tuple[int, ...]) -> Name | None:
        found = _NAME.fullmatch(text)
        if not found:
            return None
        known = (n for n in reversed(scopes) if Name(found[2], n) in self.declared or Name(found[2], n) in self.labels)
        return Name(found[2], next(known, 0), bool(found[1]))

    def operand(self, text: str, scopes: tuple[int, ...], statement: str) -> Operand:
        def simple(piece: str) -> Operand:
            if not piece:
                raise _unparsable("an operand is missing", statement)
            if re.search(r"[\w\]}] +[\w%\[{]", piece):
                raise _unparsable("a `,` or a `;` is missing", statement)
            piece = piece.strip()
            return self.name(piece, scopes) or _literal(piece) or Opaque(piece)

        if text.startswith("{") and text.endswith("}"):
            return Vector(tuple(map(simple, _split(text[1:-1], ","))))
        if text.startswith("[") and text.endswith("]"):
            base, plus, offset = text[1:-1].partition("+")
            return Memory(simple(base), simple(offset) if plus else Literal(0))
        whole = simple(text)
        if isinstance(whole, Opaque) and text.count("|") == 1 and "(" not in text:
            return Pair(tuple(map(simple, text.split("|"))))
        return whole


@lru_cache(maxsize=4096)
def parse(text: str) -> Snippet:
    """Parse text that is already `normalised`."""
    return _Parser().read(text)
