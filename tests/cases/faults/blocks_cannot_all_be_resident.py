"""Blocks that wait for each other, but cannot all be resident, are a fault in the simulator.

Each block takes 128 KiB of shared memory, so a multiprocessor holds one, and the simulated device has four. Five blocks
that meet at a counter would hang there, and `T.sync_grid` could not be launched.
"""

import numpy as np

import glasstile as gt
import glasstile.language as T


def meeting(style):
    @T.prim_func
    def kernel(Count: T.Tensor((1,), "int32"), Y: T.Tensor((5, 128), "int32")):
        with T.Kernel(5, threads=128) as block:
            big, t = T.alloc_shared((32768,), "int32"), T.get_thread_binding()
            big[t * 256] = t
            if style == "grid":
                T.sync_grid()
            elif t == 0:
                T.atomic_add(Count[0], 1, memory_order="release")
                while T.atomic_load(Count[0], memory_order="acquire") < 5:
                    pass
            T.sync_threads()
            Y[block, t] = big[(127 - t) * 256]

    return kernel


def check(target):
    clean = []
    for style in ("counter", "grid"):
        kernel = gt.compile(meeting(style), target="sim:sm_90a", sim=gt.SimOptions(sm_count=4))
        assert kernel.resources[0].blocks_per_sm == 1
        try:
            kernel(np.zeros(1, np.int32), np.zeros((5, 128), np.int32))
            clean.append(style)
        except gt.Error:
            pass
    assert not clean, f"5 blocks ran together on room for 4: {clean}"
