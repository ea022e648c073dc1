"""Accesses such as `x[2 * i]` and `x[2 * i + 1]`, which are adjacent only when taken together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from glasstile import ir
from glasstile.analysis.dependence import in_memory, is_guarded, is_pinned, reads, storage
from glasstile.arith import Facts, Poly
from glasstile.arith.normal import SIGNED
from glasstile.diagnostics import Location
from glasstile.diagnostics.frozen import frozen
from glasstile.passes.lower.nest import Loops
from glasstile.passes.lower.runs import find_run
from glasstile.passes.lower.transfers import Transfer

_STRIDES = range(2, 9)


@frozen
class InterleavedRun:
    """One transfer for several accesses. `registers` has the place of each, and `guards` are over the whole run."""

    transfer: Transfer
    guards: list[ir.Expr]
    registers: dict[ir.Element, ir.Load]


class Interleaver:
    """For a nest whose body runs under `guards`. `is_known` tells what can be evaluated outside the body."""

    def __init__(
        self, loops: Loops, guards: Sequence[ir.Expr], is_known: Callable[[ir.Expr], bool], facts: Facts, loc: Location
    ) -> None:
        self.outer, (self.var, self.extent) = loops[:-1], loops[-1]
        self.guards, self.is_known, self.facts, self.loc = guards, is_known, facts, loc
        self.position = ir.Var("position")

    def _groups(self, elements: Sequence[ir.Element]) -> Iterator[tuple[InterleavedRun, bool]]:
        """Yield each group of interleaved accesses, with whether it leaves no element of its run out."""
        found: dict[tuple[ir.Address, int], dict[ir.Element, int]] = {}
        for element in elements:
            if not in_memory(element.buffer) or not element.indices or element.indices[-1].dtype not in SIGNED:
                continue
            last = self.facts.poly(element.indices[-1])
            stride = last.terms.get((self.var,), 0)
            if stride in _STRIDES and all(map(self.is_known, element.indices)):
                start = last - Poly.of(self.var) * stride - last.constant % stride
                whole = ir.Address(
                    element.buffer, (*element.indices[:-1], start.to_expr(element.indices[-1].dtype) + self.position)
                )
                if self.var not in whole.vars:
                    found.setdefault((whole, stride), {})[element] = last.constant % stride
        for (whole, stride), members in found.items():
            facts = self.facts.ranging((self.position, self.extent * stride))
            run = find_run(whole, self.position, self.extent * stride, facts)
            if run is None or run.repeat > 1 or run.width == 1:
                continue
            guards = [ir.substitute(each, {self.var: self.position // stride}) for each in self.guards]
            used = whole.vars.union(*(each.vars for each in guards))
            outer = tuple(loop for loop in self.outer if loop[0] in used)
            transfer = Transfer(whole, run, outer, self.position, facts, self.loc)
            registers = {
                element: ir.Load(transfer.held, transfer.slot(self.var * stride + residue))
                for element, residue in members.items()
            }
            yield InterleavedRun(transfer, guards, registers), len(set(members.values())) == stride

    def loads(self, when: Mapping[ir.Load, ir.Expr], changing: set[ir.Buffer]) -> Iterator[InterleavedRun]:
        """Yield the groups of loads.

        An element that the body might not read is loaded only from a tensor that nothing writes.
        """

        def is_harmless(buffer: ir.Buffer) -> bool:
            return is_guarded(buffer) and storage(buffer) not in changing

        usable = [
            load
            for load, condition in when.items()
            if condition is ir.TRUE or (is_harmless(load.buffer) and not ir.loads(*load.indices))
        ]
        return (each for each, full in self._groups(usable) if full or is_harmless(each.transfer.element.buffer))

    def stores(self, body: ir.Body) -> Iterator[InterleavedRun]:
        """Yield the groups of stores that fill a run, are their buffer's only ones, and are followed by no
        read of it.
        """
        stores = {ir.Address(each.buffer, each.indices): each for each in body if isinstance(each, ir.Store)}
        for interleaved, full in self._groups(list(stores)):
            members, target = (
                [stores[each] for each in interleaved.registers],
                storage(interleaved.transfer.element.buffer),
            )  # type: ignore[index]
            written = [e for stmt in body for e in ir.all_effects(stmt) if e.mode is not ir.Mode.READ]
            later = body[min(map(body.index, members)) + 1 :]
            alone = sum(storage(effect.buffer) is target for effect in written) == len(members)
            if full and alone and target not in reads(*later) and not any(map(is_pinned, later)):
                yield interleaved
