"""Other spellings of the kernels in plainest.py, each as edits of its text."""

import re
from typing import NamedTuple

from plainest import ATTENTION, INT4, MATMUL


class Form(NamedTuple):
    """`edits` map text to its replacement, whose further lines get the indentation of the line that it stands in.

    A form that does the plainest one's work must give as many of each costly instruction. One that does `other_work`
    must keep its optimisations and its kinds of instruction, except for those that it `lacks`, and add what it `needs`.
    """

    plainest: str
    edits: dict
    other_work: bool = False
    lacks: tuple = ()
    needs: tuple = ()

    def source(self):
        text = self.plainest
        for old, new in self.edits.items():
            assert text.count(old) == 1, old
            indentation = re.match(" *", text[text.rfind("\n", 0, text.index(old)) + 1 :])[0]
            text = text.replace(old, new.replace("\n", "\n" + indentation))
        return text


def before(line, new):
    return {line: f"{new}\n{line}"}


def by_element(rows, columns, statement):
    return f"for i, j in T.Parallel({rows}, {columns}):\n    {statement}"


LOAD_A, LOAD_B = "T.copy(A[y * tm, step * 64], a)", "T.copy(B[x * tn, step * 64], b)"
PRODUCT, STORE = "T.gemm(a, b, total, transpose_B=True)", "T.copy(total, Out[y * tm, x * tn])"
MASK = "score[i, j] = T.if_then_else(step * 64 + j <= band * 128 + i, score[i, j], hidden)"
TMA_LOADS = ("producer", "cp.async.bulk.tensor.load", "mbarrier", "setmaxnreg")
TMA_STORES = ("staged-result", "tma-store", "cp.async.bulk.tensor.store", "stmatrix")
GRID = ("persistent", "multicast")

FORMS = {
    "two gathers": Form(
        MATMUL,
        {
            LOAD_A: by_element("tm", 64, "a[i, j] = A[Table[(y * tm + i) % 1024], step * 64 + j]"),
            LOAD_B: by_element("tn", 64, "b[i, j] = B[Table[x * tn + i], step * 64 + j]"),
        },
        True,
        (*TMA_LOADS, *TMA_STORES, *GRID, "products-in-flight"),
        ("cp.async.cg",),
    ),
    "mask by if": Form(ATTENTION, {MASK: "if step * 64 + j > band * 128 + i:\n    score[i, j] = hidden"}),
    "sliding window by or": Form(
        ATTENTION,
        {MASK: "if step * 64 + j > band * 128 + i or step * 64 + j < band * 128 + i - 200:\n    score[i, j] = hidden"},
        True,
    ),
    "running sum by fma": Form(ATTENTION, {"mass[i] * shrink[i] + added[i]": "T.fma(mass[i], shrink[i], added[i])"}),
    "return past the edge": Form(MATMUL, before("T.clear(total)", "if y * tm >= m:\n    T.thread_return()")),
    "register named xbar": Form(MATMUL, before(STORE, 'T.inline_asm("{ .reg .b32 xbar; mov.b32 xbar, 0; }", "")')),
    "int4 in groups of 32": Form(INT4, {"512, 128\n": "512, 32\n"}, True),
}
