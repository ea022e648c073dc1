"""Def-use webs of fragments: which stores and which reads must agree on how a fragment's values are represented.

`score[i, j] = exp(score[i, j])` over the whole tile reads one web of `score`, and starts another.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable

from glasstile import ir
from glasstile.analysis.dependence import covers, jumps, leaves_loop, overwritten

Web = Hashable
_Current = dict[ir.Buffer, Web]


class Webs:
    """The webs of some `fragments` in `body`. Values that meet where paths join are one web if any of them is read."""

    def __init__(self, body: ir.Body, fragments: Collection[ir.Buffer]) -> None:
        self._joined: dict[Web, Web] = {}
        self._meetings: dict[Web, list[Web]] = {}  # where paths join, what arrives
        self._needed: list[Web] = []
        self._visit(body, {each: each for each in fragments}, True)
        while self._needed:
            for arriving in self._meetings.pop(meeting := self._needed.pop(), ()):
                self._join(meeting, arriving)
                self._needed.append(arriving)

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

    def _meeting(self, *arriving: Web) -> Web:
        self._meetings[meeting := object()] = list(arriving)
        return meeting

    def _access(self, stmt: ir.Stmt, current: _Current, replaced: Collection[ir.Buffer]) -> None:
        read = ir.roots_read(stmt) - overwritten(stmt) if replaced else set()
        for fragment in {effect.buffer for effect in ir.own_effects(stmt)} & current.keys():
            if fragment in read or fragment not in replaced:
                self._join(current[fragment], (stmt, fragment, "before"))
                self._needed.append(current[fragment])
            if fragment in replaced:
                current[fragment] = stmt, fragment, "after"
            else:
                self._join(current[fragment], (stmt, fragment, "after"))

    def _visit(self, body: ir.Body, current: _Current, straight: bool, loop: ir.Parallel | None = None) -> None:
        """`straight` is false where a jump may skip a statement. `loop` is the parallel loop whose body this is."""
        for stmt in body:
            if isinstance(stmt, ir.For | ir.While):
                self._loop(stmt, current, straight and loop is None)
                continue
            if loop is not None:
                replaced = {stmt.buffer} if isinstance(stmt, ir.Store) and _replaces(loop, stmt) else set()
            else:
                replaced = overwritten(stmt)
            self._access(stmt, current, replaced if straight and not ir.bodies(stmt) else ())
            if isinstance(stmt, ir.Parallel):
                self._visit(stmt.body, current, straight and not leaves_loop(stmt.body), stmt)
            elif ir.bodies(stmt):
                ends = [dict(current), dict(current)]  # the threads outside a role are its second path
                for inner, end in zip(ir.bodies(stmt), ends):
                    self._visit(inner, end, straight and loop is None)
                for fragment in ir.roots_written(stmt) & current.keys():
                    current[fragment] = self._meeting(*(end[fragment] for end in ends))

    def _loop(self, loop: ir.For | ir.While, current: _Current, straight: bool) -> None:
        if isinstance(loop, ir.For):
            self._access(loop, current, ())
        heads = {each: self._meeting(current[each]) for each in ir.roots_written(loop) & current.keys()}
        current.update(heads)
        if isinstance(loop, ir.While):
            self._access(loop, current, ())
        end = dict(current)
        self._visit(loop.body, end, straight and not jumps(loop.body))
        for fragment, head in heads.items():
            self._meetings[head].append(end[fragment])


def _replaces(loop: ir.Parallel, store: ir.Store) -> bool:
    """Whether the store reaches every element, each in one iteration, which is the only one to touch that element."""
    if not covers(loop, store) or not set(loop.vars) <= set(store.indices):
        return False
    return all(each.origin == store.indices for each in ir.all_effects(loop) if each.buffer is store.buffer)
