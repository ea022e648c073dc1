"""Def-use webs of fragments: which stores and which reads must agree on how a fragment's values are represented.

`score[i, j] = exp(score[i, j])` over the whole tile reads one web of `score`, and starts another.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from glasstile import ir
from glasstile.analysis.dependence import covers, leaves_loop, overwritten

Web = Hashable
_Current = dict[ir.Buffer, Web]


class Webs:
    """The webs of some `fragments` in `body`. Webs that meet where paths join are one, even if their value is dead."""

    def __init__(self, body: ir.Body, fragments: Collection[ir.Buffer]) -> None:
        self._joined: dict[Web, Web] = {}
        self._visit(body, {each: each for each in fragments}, True)

    def read(self, stmt: ir.Stmt, fragment: ir.Buffer) -> Web:
        """The web that a statement itself reads."""
        return self._find((stmt, fragment, "before"))

    def written(self, stmt: ir.Stmt, fragment: ir.Buffer) -> Web:
        """The web that a statement itself writes."""
        return self._find((stmt, fragment, "after"))

    def _find(self, web: Web) -> Web:
        while web in self._joined:
            web = self._joined[web]
        return web

    def _join(self, kept: Web, other: Web) -> None:
        if (kept := self._find(kept)) != (other := self._find(other)):
            self._joined[other] = kept

    def _access(self, stmt: ir.Stmt, current: _Current, replaced: Collection[ir.Buffer]) -> None:
        for fragment in {effect.buffer for effect in ir.own_effects(stmt)} & current.keys():
            self._join(current[fragment], (stmt, fragment, "before"))
            if fragment in replaced:
                current[fragment] = stmt, fragment, "after"
            else:
                self._join(current[fragment], (stmt, fragment, "after"))

    def _visit(self, body: ir.Body, current: _Current, straight: bool, loop: ir.Parallel | None = None) -> None:
        """`straight` is false where a jump may skip a statement. `loop` is the parallel loop whose body this is."""
        for stmt in body:
            if loop is not None:
                replaced = {stmt.buffer} if isinstance(stmt, ir.Store) and _replaces(loop, stmt) else set()
            else:
                replaced = overwritten(stmt)
            self._access(stmt, current, replaced if straight and not ir.bodies(stmt) else ())
            if isinstance(stmt, ir.Parallel):
                self._visit(stmt.body, current, straight and not leaves_loop(stmt.body), stmt)
                continue
            for inner in ir.bodies(stmt):
                inside = dict(current)
                self._visit(inner, inside, straight and loop is None and not leaves_loop(inner))
                for fragment, web in inside.items():
                    self._join(current[fragment], web)


def _replaces(loop: ir.Parallel, store: ir.Store) -> bool:
    """Whether the store reaches every element, each in one iteration, which is the only one to touch that element."""
    if not covers(loop, store) or not set(loop.vars) <= set(store.indices):
        return False
    return all(each.origin == store.indices for each in ir.all_effects(loop) if each.buffer is store.buffer)
