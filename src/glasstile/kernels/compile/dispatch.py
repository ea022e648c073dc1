"""Several programs behind one call, chosen by the dynamic sizes."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence
from inspect import isfunction
from typing import Any

from glasstile import ir
from glasstile.diagnostics import CompileError, Remark
from glasstile.diagnostics.frozen import frozen
from glasstile.kernels.compile.options import nearest

Limits = dict[str, int]


@frozen
class Family:
    """What `dispatch` gives and `compile` takes. `functions` are the members as given, with options of their own."""

    members: tuple[tuple[Limits, ir.Program], ...]
    traced_remarks: tuple[Remark, ...] = ()
    functions: tuple[Any, ...] = ()


def program_of(func: Any) -> ir.Program:
    """The IR of a `T.prim_func`, of a compiled kernel, or IR itself."""
    program = getattr(func, "program", func)
    if not isinstance(program, ir.Program):
        what = f"the function `{func.__name__}`" if isfunction(func) else f"an object of type {type(func).__name__}"
        fix = "decorate the kernel with `@T.prim_func`; if this is a factory, call it and pass what it returns"
        raise CompileError("not_a_kernel", f"{what} is not a `T.prim_func`", fix=fix)
    if not program.kernels:
        fix = "open a `with T.Kernel(...):`"
        raise CompileError("launch", f"`{program.name}` launches nothing", program.loc, fix=fix)
    return program


def _signature(program: ir.Program) -> list[str]:
    def show(param: ir.Buffer | ir.Var) -> str:
        if isinstance(param, ir.Var):
            return f"a scalar of {param.dtype}"
        return f"a {param.dtype} tensor of shape {param.shape}" + f" and strides {param.strides}" * bool(param.strides)

    sizes = ", ".join(f"{size.name}: {size.dtype}" for size in program.sizes)
    return [*map(show, program.params), f"the outputs {program.outputs} and the dynamic sizes ({sizes})"]


def _check_signatures(programs: Sequence[ir.Program]) -> None:
    first = programs[0]
    for index, program in enumerate(programs):
        if len(program.params) != len(first.params):
            problem = f"it has {len(program.params)} parameters, not {len(first.params)}"
        else:
            subjects = [*(f"`{param.name}` is" for param in program.params), "it has"]
            pairs = zip(subjects, _signature(program), _signature(first))
            problem = next((f"{subject} {mine}, not {theirs}" for subject, mine, theirs in pairs if mine != theirs), "")
        if problem:
            message = f"the signature of variant {index} differs from that of variant 0: {problem}"
            raise CompileError("dispatch", message, program.loc, first.loc, labels=[f"variant {index}", "variant 0"])


def _limits(limits: Any, index: int, program: ir.Program) -> Limits:
    if not isinstance(limits, Mapping):
        raise CompileError("dispatch", f"the limits of variant {index} must be a mapping, not {limits!r}", program.loc)
    known = [var.name for var in program.scalars if var.dtype.is_integer]
    result = {}
    for size, limit in limits.items():
        name = size if isinstance(size, str) else str(getattr(size, "name", size))
        if known.count(name) != 1:
            message = f"variant {index} has a limit on `{name}`, which is {'ambiguous' if name in known else 'unknown'}"
            notes = [f"sizes: {', '.join(known) or 'none'}"]
            raise CompileError("dispatch", message, program.loc, notes=notes, fix=nearest(name, {*known} - {name}))
        if isinstance(limit, bool) or not isinstance(limit, numbers.Integral):
            message = f"the limit on `{name}` of variant {index} must be an integer, not {limit!r}"
            raise CompileError("dispatch", message, program.loc)
        result[name] = int(limit)
    return result


def _check_reachable(members: Sequence[tuple[Limits, ir.Program]]) -> None:
    """A variant's limits ever decide for it if and only if they do for the largest sizes that they allow."""
    for index, (limits, program) in enumerate(members):
        largest = {var.name: ir.finite_range(var.dtype)[1] for var in members[0][1].scalars}
        largest |= {name: min(limit, largest[name]) for name, limit in limits.items()}
        chosen = choose([each for each, _ in members], largest)
        if any(largest[size.name] < 0 for size in program.sizes):
            reason = "no size is negative"
        elif chosen != index:
            reason = f"variant {chosen}, with the limits {members[chosen][0]}, comes first and takes all of its sizes"
        else:
            continue
        message = f"variant {index} can never be reached by its limits: {reason}"
        raise CompileError("dispatch", message, program.loc, fix="list the variants from the smallest limits up")


def choose(limits: Sequence[Limits], sizes: Mapping[str, int]) -> int:
    """The first variant whose limits all hold, or else the last."""
    fitting = (index for index, each in enumerate(limits[:-1]) if all(sizes[name] <= each[name] for name in each))
    return next(fitting, len(limits) - 1)


def dispatch(variants: Iterable[tuple[Mapping[Any, int], Any]]) -> Family:
    """Each variant is `(upper limits on sizes by name, function)`. A call takes the first whose limits all hold."""
    pairs = list(variants) if isinstance(variants, Iterable) else []
    if not pairs or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        fix = 'write `gt.dispatch([({"m": 16}, small), ({}, large)])`'
        raise CompileError("dispatch", "`gt.dispatch` takes a list of one or more (limits, function) pairs", fix=fix)
    programs = [program_of(func) for _, func in pairs]
    _check_signatures(programs)
    members = tuple((_limits(pair[0], index, programs[0]), programs[index]) for index, pair in enumerate(pairs))
    _check_reachable(members)
    functions = tuple(func for _, func in pairs)
    return Family(members, tuple(each for func in functions for each in getattr(func, "traced_remarks", ())), functions)
