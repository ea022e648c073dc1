"""A relaxed atomic hands data from one block to another only between two fences (PTX ISA, "Release and Acquire")."""

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T

BLOCKS = 3
RIGHT = [
    "write barrier fence count fence barrier read",
    "write fence barrier count barrier fence read",
    "write barrier release fence barrier read",
]
WRONG = [
    "write barrier count fence barrier read",
    "write barrier fence count barrier read",
    "fence write barrier count fence barrier read",
    "write barrier fence count barrier read fence",
]


def sum_by_the_last_block(steps, target, **options):
    @T.prim_func
    def kernel(
        X: T.Tensor((BLOCKS, 64), "float32"),
        Parts: T.Tensor((BLOCKS, 64), "float32"),
        Done: T.Tensor(1, "int32"),
        Y: T.Tensor(64, "float32"),
    ):
        with T.Kernel(BLOCKS, threads=64) as block:
            t, before = T.get_thread_binding(), T.alloc_shared(1, "int32")
            for step in steps.split():
                if step == "write":
                    Parts[block, t] = X[block, t] * 2
                elif step == "barrier":
                    T.sync_threads()
                elif step == "fence":
                    T.inline_asm("fence.acq_rel.gpu;", "")
                elif step == "read":
                    if before[0] == BLOCKS - 1:
                        Y[t] = Parts[0, t] + Parts[1, t] + Parts[2, t]
                elif t == 0:
                    order = "release" if step == "release" else "relaxed"
                    before[0] = T.atomic_add(Done[0], 1, memory_order=order, return_prev=True)

    x = np.random.default_rng(0).integers(-9, 9, (BLOCKS, 64)).astype(np.float32)
    y = np.full(64, np.nan, np.float32)
    gt.compile(kernel, target=target, **options)(x, np.full_like(x, np.nan), np.zeros(1, np.int32), y)
    np.testing.assert_array_equal(y, 2 * x.sum(0))


@pytest.mark.parametrize("steps", RIGHT)
def test_fences_on_both_sides_order_the_data(target, steps):
    sum_by_the_last_block(steps, target)


@pytest.mark.parametrize("simulator", ["sim", "sim:sm_80"])
@pytest.mark.parametrize("steps", WRONG)
def test_a_fence_that_is_missing_or_misplaced_is_a_race(simulator, steps):
    with pytest.raises(gt.KernelFault) as caught:
        sum_by_the_last_block(steps, simulator)
    assert caught.value.kind == "race" and "`Parts`" in str(caught.value)


def test_a_fence_does_not_release_what_other_threads_wrote():
    with pytest.raises(gt.KernelFault, match="`Parts`"):
        steps = "write fence count fence barrier read"
        sum_by_the_last_block(steps, "sim:sm_80", pass_configs={"gt.implicit_barriers": False})
