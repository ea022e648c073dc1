"""Other spellings of the kernels in plainest.py, each as edits of its text."""

import re
import textwrap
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


def under(source, condition):
    """The edit that puts the loop's body under an `if`."""
    body = re.search(r"num_stages=\d\):\n {12}(.*\n(?: {12}.*\n)*.*T\.gemm.*)", source)[1]
    return {body: f"if {condition}:\n" + textwrap.indent(textwrap.dedent(" " * 12 + body), "    ")}


def before(line, new):
    return {line: f"{new}\n{line}"}


def by_element(rows, columns, statement):
    return f"for i, j in T.Parallel({rows}, {columns}):\n    {statement}"


LOAD_A, LOAD_B = "T.copy(A[y * tm, step * 64], a)", "T.copy(B[x * tn, step * 64], b)"
PRODUCT, STORE = "T.gemm(a, b, total, transpose_B=True)", "T.copy(total, Out[y * tm, x * tn])"
HALF = "[:, half * 32 : (half + 1) * 32]"
LOAD_K, LOAD_V = "T.copy(K[head, step * 64, 0], k)", "T.copy(V[head, step * 64, 0], v)"
MASK = "score[i, j] = T.if_then_else(step * 64 + j <= band * 128 + i, score[i, j], hidden)"
PAGES = (
    "for page in T.serial(2):\n    T.copy({}[head, Table[step * 2 + page] * 32, 0], {}[page * 32 : page * 32 + 32, :])"
)
NIBBLE = 'nibble = (T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4)) & 15'
WEIGHT = 'w[i, j] = T.cast(nibble - 8, "float16") * Scale[x * 64 + i, (step * 128 + j) // group]'
COUNTER = 'count = T.alloc_var("int32", init=0)'
TMA_LOADS = ("producer", "cp.async.bulk.tensor.load", "mbarrier", "setmaxnreg")
TMA_STORES = ("staged-result", "tma-store", "cp.async.bulk.tensor.store", "stmatrix")
GRID = ("persistent", "multicast", "stream-k")

FORMS = {
    "default stages": Form(MATMUL, {", num_stages=3": ""}),
    "serial loop": Form(MATMUL, {"T.Pipelined": "T.serial", ", num_stages=3": ""}),
    "attention in a serial loop": Form(ATTENTION, {"T.Pipelined": "T.serial", ", num_stages=2": ""}),
    "block-sparse matmul": Form(MATMUL, under(MATMUL, "Table[step] != 0"), True),
    "block-sparse matmul by continue": Form(MATMUL, before(LOAD_A, "if Table[step] == 0:\n    continue"), True),
    "block-sparse attention": Form(ATTENTION, under(ATTENTION, "Table[band * 16 + step] != 0"), True, ("persistent",)),
    "counter": Form(
        MATMUL,
        before("T.clear(total)", COUNTER)
        | {each: each.replace("step", "count") for each in (LOAD_A, LOAD_B)}
        | {PRODUCT: f"{PRODUCT}\ncount += 1"},
    ),
    "barriers": Form(MATMUL, {PRODUCT: f"T.sync_threads()\n{PRODUCT}\nT.sync_threads()"}),
    "two half-depth products": Form(
        MATMUL, {PRODUCT: f"for half in T.unroll(2):\n    T.gemm(a{HALF}, b{HALF}, total, transpose_B=True)"}
    ),
    "operand by element": Form(MATMUL, {LOAD_A: by_element("tm", 64, "a[i, j] = A[y * tm + i, step * 64 + j]")}),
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
    "pages": Form(ATTENTION, {LOAD_K: PAGES.format("K", "k"), LOAD_V: PAGES.format("V", "v")}, True),
    "mask by if": Form(ATTENTION, {MASK: "if step * 64 + j > band * 128 + i:\n    score[i, j] = hidden"}),
    "sliding window by or": Form(
        ATTENTION,
        {MASK: "if step * 64 + j > band * 128 + i or step * 64 + j < band * 128 + i - 200:\n    score[i, j] = hidden"},
        True,
    ),
    "exp and a separate scale": Form(
        ATTENTION,
        {
            "score[i, j], hidden": "score[i, j] * 0.0866434, hidden",
            "T.exp2(old[i] * 0.125 - peak[i] * 0.125)": "T.exp(old[i] - peak[i])",
            "T.exp2(score[i, j] * 0.125 - peak[i] * 0.125)": "T.exp(score[i, j] - peak[i])",
        },
        True,
    ),
    "costly masked function": Form(
        ATTENTION,
        {"score[i, j], hidden": "30 * T.tanh(score[i, j] / 30), hidden"},
        True,
        ("ping-pong", "mask-elided"),
    ),
    "running sum by fma": Form(ATTENTION, {"mass[i] * shrink[i] + added[i]": "T.fma(mass[i], shrink[i], added[i])"}),
    "two dynamic sizes": Form(MATMUL, {", 512, ": ', T.dynamic("n"), '}, True),
    "odd grid": Form(MATMUL, {", 512, ": ", 768, "}, True),
    "causal with a dynamic length": Form(ATTENTION, {'("heads"), 256': '("heads"), T.dynamic("length")'}, True),
    "reversed bands": Form(
        ATTENTION,
        {"(band, head)": "(place, head)"} | before("q = T.alloc", "band = T.ceildiv(length, 128) - 1 - place"),
    ),
    "prelude": Form(MATMUL, {"threads=threads": 'threads=threads, prelude="// no declarations"'}),
    "return past the edge": Form(MATMUL, before("T.clear(total)", "if y * tm >= m:\n    T.thread_return()")),
    "return by a table": Form(MATMUL, before("T.clear(total)", "if y > Table[0]:\n    T.thread_return()"), True, GRID),
    "register named xbar": Form(MATMUL, before(STORE, 'T.inline_asm("{ .reg .b32 xbar; mov.b32 xbar, 0; }", "")')),
    "result added to a tensor": Form(
        MATMUL, {STORE: by_element("tm", "tn", "Out[y * tm + i, x * tn + j] += total[i, j]")}, True
    ),
    "sum that starts from the result": Form(MATMUL, {"T.clear(total)": "T.copy(Out[y * tm, x * tn], total)"}, True),
    "weights through shared memory": Form(ATTENTION, {"weight = T.alloc_fragment": "weight = T.alloc_shared"}),
    "int4 scaled in float32": Form(INT4, {'8, "float16")': '8, "float32")'}, True),
    "int4 by bytes": Form(
        INT4,
        {
            "T.Parallel(64, 128)": "T.Parallel(64, 64)",
            NIBBLE: 'byte, scale = T.cast(packed[i, j], "int32"), Scale[x * 64 + i, step]',
            WEIGHT: 'w[i, 2 * j] = T.cast((byte & 15) - 8, "float16") * scale\n'
            'w[i, 2 * j + 1] = T.cast((byte >> 4) - 8, "float16") * scale',
        },
    ),
    "int4 by an inner loop": Form(
        INT4,
        {
            "T.Parallel(64, 128)": "T.Parallel(64, 64)",
            NIBBLE: 'byte = T.cast(packed[i, j], "int32")',
            WEIGHT: "for v in T.serial(2):\n"
            '    w[i, 2 * j + v] = T.cast((byte >> 4 * v & 15) - 8, "float16") * Scale[x * 64 + i, step]',
        },
    ),
    "int4 in three loops": Form(
        INT4,
        {
            "T.clear(total)": 'fields = T.alloc_fragment((64, 128), "int32")\nT.clear(total)',
            WEIGHT: "fields[i, j] = nibble",
            **before(
                "T.gemm(w, a",
                by_element(64, 128, 'w[i, j] = T.cast(fields[i, j] - 8, "float16")\n')
                + by_element(64, 128, "w[i, j] *= Scale[x * 64 + i, step]"),
            ),
        },
    ),
    "int4 in groups of 32": Form(INT4, {"512, 128\n": "512, 32\n"}, True),
    "int4 as the second operand": Form(
        INT4,
        {
            "((64, m), ": "((m, 64), ",
            "T.gemm(w, a": "T.gemm(a, w",
            "= total[i, j]": "= total[j, i]",
        },
    ),
    "int4 as a type": Form(
        INT4,
        {
            "(0, 255)": "(0, 15)",
            '(n, k // 2), "uint8"': '(n, k), "uint4"',
            '(64, 64), "uint8"': '(64, 128), "uint4"',
            "step * 64]": "step * 128]",
            '(T.cast(packed[i, j // 2], "int32") >> (j % 2 * 4)) & 15': 'T.cast(packed[i, j], "int32")',
        },
    ),
    **{
        f"{rows} rows": Form(
            MATMUL,
            {"128, 256, 256": f"{rows}, 128, 128", '"m": 136': f'"m": {rows}', '"m": 20000': '"m": 2000'},
            True,
            (*TMA_STORES, *GRID, "setmaxnreg"),
        )
        for rows in (16, 32)
    },
}
