"""Between two products, the scores stay in the first one's accumulator, and one copy makes the second one's operand.

    gemm(q, k, score, clear=True)                     gemm(q, k, score, clear=True)
    for i, j in parallel(128, 128):                   for i, j in parallel(128, 128):
      p[i, j] = exp(score[i, j] - peak[i])     ->       score[i, j] = exp(score[i, j] - peak[i])
      weight[i, j] = float16(p[i, j])                 copy(score, weight)
    gemm(weight, v, mix)                              gemm(weight, v, mix)

The exponentials can then run beside the product that still reads the last step's `weight`, in no more registers.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from glasstile import ir
from glasstile.analysis.dependence import leaves_loop, overwritten, touches, users
from glasstile.passes.context import Context, kernel_pass
from glasstile.passes.normalize.products.steps import (
    each_step,
    fixed_roots,
    has_free_steps,
    is_elementwise,
    own_loads,
    sums_of,
)
from glasstile.passes.normalize.simplify import only_store


def _copied_from(store: ir.Store, loop: ir.Parallel) -> ir.Buffer | None:
    """Return the fragment of which a store converts the element that the same loop leaves there."""
    value = store.value.args[0] if isinstance(store.value, ir.Op) and store.value.name == "cast" else store.value
    last = {each.buffer: each for each in loop.body if isinstance(each, ir.Store)}
    for fragment, other in last.items():
        is_read_back = value is ir.Load(fragment, loop.vars) and loop.body.index(other) < loop.body.index(store)
        if other is not store and (is_read_back or (isinstance(value, ir.Var) and value is other.value)):
            return fragment
    return None


def _with_operands_apart(step: ir.For) -> ir.For:
    operands = {each.a.buffer for each in step.body if isinstance(each, ir.Gemm)}

    def split(loop: ir.Stmt) -> Iterator[ir.Stmt]:
        if isinstance(loop, ir.Parallel) and is_elementwise(loop):
            for store in (each for each in loop.body if isinstance(each, ir.Store) and each.buffer in operands):
                if users(store.buffer, loop.body) == [store] and (source := _copied_from(store, loop)) is not None:
                    rest = tuple(each for each in loop.body if each is not store)
                    yield from split(replace(loop, body=rest if (only := only_store(rest)) is None else (only,)))
                    yield ir.Copy(ir.Region.whole(source), ir.Region.whole(store.buffer), loc=store.loc)
                    return
        yield loop

    body = tuple(each for stmt in step.body for each in split(stmt))
    return step if body == step.body else replace(step, body=body)


def _in_place(step: ir.For, kernel: ir.Kernel) -> ir.For:
    """Let an accumulator stand for each fragment of its type that starts to live in the loop where it dies."""
    products = [each for each in ir.walk(step.body) if isinstance(each, ir.Gemm)]
    if len(products) < 2 or leaves_loop(step.body):
        return step
    used, fixed, body = ir.buffers_in(step.body), fixed_roots(kernel), step.body
    fragments = (each for each in used if each.scope is ir.Scope.FRAGMENT and each not in fixed)
    private = {each for each in fragments if len(users(each, body)) == len(users(each, kernel.body))}
    for position in range(len(body)):
        loop = body[position]
        if not isinstance(loop, ir.Parallel) or not is_elementwise(loop) or (store := only_store(loop.body)) is None:
            continue
        new, before, after = store.buffer, body[:position], body[position + 1 :]
        if new not in private or new in touches(*before, *products) or new not in overwritten(loop):
            continue
        for old in (each for each in used if each in sums_of(step) & own_loads(loop) & private):
            first = next((each for each in before if old in touches(each)), loop)
            is_own = all(each.origin == loop.vars for each in ir.all_effects(loop) if each.buffer is old)
            is_alike = (old.dtype, old.shape) == (new.dtype, new.shape)
            if is_own and is_alike and old in overwritten(first) and old not in touches(*after):
                body = (*before, *ir.replace_buffers(body[position:], {new: old}))
                break
    return step if body is step.body else replace(step, body=body)


@kernel_pass(needs={"join_scaled_steps"}, before={"add_threads", "plan_products"})
def keep_scores_in_place(kernel: ir.Kernel, context: Context) -> ir.Kernel:
    """In a loop of products, update a result in its own fragment, and convert it to an operand in a line of its own."""
    if not has_free_steps(kernel):
        return kernel
    apart = each_step(kernel, _with_operands_apart)
    return each_step(apart, lambda step: _in_place(step, apart))
