"""`gt.jit` notices a change in an object that it is given, also a nested, slotted, private or array attribute."""

import numpy as np

import glasstile as gt
import glasstile.language as T


class Slotted:
    __slots__ = ("gain",)


def check(target):
    @gt.jit(target=target)
    def make(config, read):
        gain = float(read(config))

        @T.prim_func
        def kernel(A: T.Tensor((1,), "float32")):
            with T.Kernel(1, threads=1):
                A[0] = gain

        return kernel

    class Config:
        pass

    nested = Config()
    nested.model = Config()
    nested.model.attention = Config()
    nested.model.attention.tile = Config()
    stale = []
    for name, config, write, read in (
        (
            "nested",
            nested,
            lambda c, x: setattr(c.model.attention.tile, "gain", x),
            lambda c: c.model.attention.tile.gain,
        ),
        ("slots", Slotted(), lambda c, x: setattr(c, "gain", x), lambda c: c.gain),
        ("private", Config(), lambda c, x: setattr(c, "_gains", (x,)), lambda c: c._gains[0]),
        ("array", Config(), lambda c, x: setattr(c, "gains", np.array([x])), lambda c: c.gains[0]),
    ):
        a = np.zeros(1, np.float32)
        for gain in (1.0, 2.0):
            write(config, gain)
            make(config, read)(a)
        stale += [name] * int(a[0] != 2)
    assert not stale, stale
