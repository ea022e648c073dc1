"""Random mixtures of what the normalising passes rewrite give the same bits on a chip as the program as written.

Every factor is a power of two and every value a small multiple of one, so fast math changes no rounding.
"""

import random
import runpy

import numpy as np
import pytest
from lowering import integers
from spellings import FAST

import glasstile as gt

PROGRAM = """
import glasstile.language as T

inf = T.infinity("float32")


@T.prim_func
def main(X: T.Tensor((150, 32), "float32"), gain: T.float32, n: T.int32, Out: T.Tensor((3, 98, 32), "float32")):
    with T.Kernel(3, threads=64) as b:
        x, y, z = (T.alloc_fragment((32, 32), "float32") for _ in range(3))
        m, r = (T.alloc_fragment((32,), "float32") for _ in range(2))
        s, w = T.alloc_shared((32, 32), "float32"), T.alloc_shared((32, 32), "float16")
        c, d = T.alloc_var("int32", init=0), T.alloc_var("int32", init=b)
        T.copy(X[b, 0], w)
        T.copy(X[b + 9, 0], x)
        T.copy(X[b + 5, 0], s)
        T.fill(y, 1)
        T.clear(z)
        T.fill(m, {start})
        T.clear(r)
{body}
        for at, each in enumerate((x, y, z)):
            T.copy(each, Out[b, at * 32, 0])
        for i in T.Parallel(32):
            Out[b, 96, i] = m[i]
            Out[b, 97, i] = r[i] + c * 100 + d
"""


def indented(lines):
    return ["    " + line for line in lines]


class Writer(random.Random):
    def pick(self, *options):
        return self.choice(options)

    def index(self, names):
        term = self.pick("{}", "{} * 2", "{} // 4", "{} % 8", "T.min({}, 9)", "abs({} - 5)", "-{}", "{} * b")
        start = self.pick("k * 16", "b * 20", "c", "n", "d * 8", "40", "0", "k * b")
        return f"{term.format(self.choice(names))} + {start}"

    def condition(self, names, depth=0):
        if depth < 2 and self.random() < 0.35:
            a, b = (self.condition(names, depth + 1) for _ in range(2))
            return self.pick(f"({a} and {b})", f"({a} or {b})", f"(not {a})")
        return f"{self.index(names)} {self.pick('<', '<=', '>', '>=', '<', '>', '==', '!=')} {self.index(names)}"

    def value(self, tile, factor):
        old, seen = f"{tile}[i, j]", self.condition("ij")
        hidden = self.pick("-inf", "-inf", "0.0", "-64.0")
        return self.pick(
            *(f"{old} * {factor}", f"T.if_then_else({seen}, {old} * {factor}, {hidden})") * 2,
            f"T.if_then_else({seen}, {hidden}, {old})",
            f"{old} + T.if_then_else({seen}, 0.0, {hidden})",
            f"T.max({old}, {self.pick('m[i]', 'y[i, j]', '-2.0')})",
            f"T.max({old} - m[i], -8.0) * 2",
            f"T.if_then_else({old} == m[i], 1.0, {self.pick('0.0', old)})",
            f"{self.pick('x', 'y', 'z', 's')}[i, j] * {factor}",
        )

    def element(self, factor, depth=0):
        tile, kind = self.pick("x", "x", "y"), self.random()
        if kind < 0.25 and depth < 2:
            test = self.pick(self.condition("ij"), self.condition("ij"), f"{tile}[i, j] > 0")
            otherwise = ["else:", *indented(self.element(factor, depth + 1))] if self.random() < 0.5 else []
            return [f"if {test}:", *indented(self.element(factor, depth + 1)), *otherwise]
        if kind < 0.4 and depth < 2:
            name = f"v{self.randrange(10**6)}"
            return [f"{name} = {self.value(tile, factor)}", *self.element(factor, 2), f"{tile}[i, j] = {name}"]
        return [f"{tile}[i, j] = {self.pick(*[self.value(tile, factor)] * 5, '-inf')}"]

    def statement(self, factor, depth):
        kind, row = self.random(), self.pick("k * 32 + b", "c + 110", "d * 16 - 8")
        if kind < 0.3:
            return ["for i, j in T.Parallel(32, 32):", *indented(self.element(factor))]
        if kind < 0.42 and depth < 2:
            return [f"if {self.condition('k')}:", *indented(self.block(factor, depth + 1, 2))]
        if kind < 0.48:
            return [f"if {self.condition('k')}:", f"    {self.pick('continue', 'continue', 'break')}"]
        if kind < 0.56:
            load = f"s[i, j] = T.if_then_else({row} + i < {self.pick(150, 150, 149, 'n')}, X[{row} + i, j], 0)"
            return ["for i, j in T.Parallel(32, 32):", f"    {load}", "T.sync_threads()", "T.copy(s, x)"]
        rows = self.pick("r[i] = T.max(r[i], m[i])", "r[i] += T.max(m[i], -4.0) * 4", "m[i] = T.max(m[i], r[i])")
        return self.pick(
            [f"T.reduce_max({self.pick('x', 'x', 'y')}, m, dim=1, clear={self.pick(True, False)})"],
            ["T.reduce_max(x, m, dim=1, clear=False)", "for i, j in T.Parallel(32, 32):", "    x[i, j] *= 2"],
            ["for i in T.Parallel(32):", f"    {rows}"],
            [self.pick("T.copy(x, y)", "T.copy(y, x)", "T.clear(x)", "T.copy(m, r)", "T.copy(x, s)")],
            ["T.copy(z, x)"],
            [self.pick("c += 8", "c += b", "d -= 1", "d = k + 1", "c = c + d", "d += n")],
        )

    def block(self, factor, depth, most):
        return [line for _ in range(self.randint(1, most)) for line in self.statement(factor, depth)]

    def program(self):
        factor = self.pick("0.5", "0.25", "2.0", "gain", "gain", "-0.5")
        body = self.block(factor, 0, 7) + self.block(factor, 0, 3)
        body = [*body, "T.gemm(w, w, z)"] if self.random() < 0.5 else ["T.gemm(w, w, z)", *body]
        if self.random() < 0.3:
            body = [f"if {self.condition('k')}:", *indented(body)]
        lines = [f"for k in {self.pick('T.serial(4)', 'T.Pipelined(b + 2, num_stages=2)')}:", *indented(body)]
        return PROGRAM.format(start=self.pick("-inf", "-16.0"), body="\n".join(indented(indented(lines))))


def check(seed, folder, target):
    path = folder / f"form_{seed}.py"
    path.write_text(Writer(seed).program())
    main, x = runpy.run_path(str(path))["main"], integers(150, 32, most=2)
    kernels = [gt.compile(main, target=each, pass_configs=FAST) for each in ("sim", target)]
    for gain, n in ((0.5, 37), (-2.0, 3)):
        expected, got = (np.full((3, 98, 32), 77, np.float32) for _ in range(2))
        for kernel, out in zip(kernels, (expected, got)):
            kernel(x, gain, n, out)
        np.testing.assert_allclose(got, expected, rtol=1e-6, err_msg=path.read_text())
    return kernels[1]


@pytest.mark.parametrize("seed", range(6))
def test_a_generated_form_keeps_its_meaning(seed, tmp_path, hopper):
    check(seed, tmp_path, hopper)
