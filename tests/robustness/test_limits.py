"""Past a stated limit the refusal is located; below it a large program still compiles. Both under caps."""

import re
from pathlib import Path

import growing
import numpy as np
import pytest
from capped import capped
from growing import kernel, traced

import glasstile as gt
from glasstile import ir
from glasstile.language.tracer import limits
from glasstile.passes.legalize.unrolling import OPERAND_REGISTERS
from glasstile.runtime.signature import largest_size

SECONDS = 60  # of CPU; many times what any case needs, so that it only ends a hang
STORE = "for i, j in T.Parallel(*total.shape):\n    Y[i * 512 + j] = total[i, j]"


def product(rows, cols):
    tiles = f"a, b = T.alloc_shared(({rows}, 16), 'float16'), T.alloc_shared((16, {cols}), 'float16')"
    total = f"total = T.alloc_fragment(({rows}, {cols}), 'float32')"
    return kernel(tiles, total, "T.gemm(a, b, total, clear_accum=True)  # here", STORE)


TOO_LARGE = {
    "fragment": kernel("T.alloc_fragment((1 << 16, 1 << 16), 'float32')  # here"),
    "local array": kernel("T.alloc_local(1 << 30, 'float32')  # here"),
    "accumulator": product(512, 512),
    "rank": kernel("T.alloc_shared((1,) * 1000, 'float32')  # here"),
    "parallel loop": kernel("for i in T.Parallel(1 << 30):  # here", "    Y[0] = 0"),
    "unrolling": kernel("for k in T.unroll(10**9):  # here", "    Y[k] = 0"),
    "stages": kernel("for k in T.Pipelined(9, num_stages=10**6):  # here", "    Y[k] = 0"),
    "macro depth": kernel("@T.macro", "def again():", "    again()  # here", "again()"),
    "recursion": kernel("def again():", "    again()  # here", "again()"),
    "nesting": kernel(*(f"{' ' * depth}if X[{depth}] > 0:  # here" for depth in range(80)), f"{' ' * 80}Y[0] = 0"),
    "grid": "with T.Kernel(1 << 40):  # here\n    Y[0] = 0",
    "threads": "with T.Kernel(1, threads=1 << 20):  # here\n    Y[0] = 0",
}


@pytest.fixture(scope="module", autouse=True)
def warm(tmp_path_factory):
    """Each child then finds the compiler loaded."""
    program = traced(tmp_path_factory.mktemp("warm"), growing.terms(1))
    gt.compile(program, target="cuda:sm_90a")
    run(program, "sim", np.zeros(1 << 20, np.float32))


def run(program, target, x):
    y = np.full(1 << 20, np.nan, np.float32)
    gt.compile(program, target=target)(np.zeros((4096, 64), np.float16), x, y)
    return y


@pytest.mark.parametrize("name", TOO_LARGE)
def test_past_a_limit_the_refusal_is_located(name, tmp_path):
    def refusal():
        with pytest.raises(gt.CompileError) as caught:
            gt.compile(traced(tmp_path, TOO_LARGE[name]), target="cuda:sm_90a")
        return caught.value.kind, caught.value.locations[0].text[-6:]

    assert capped(refusal, SECONDS) == ["limit", "# here"]


def test_too_much_shared_memory_says_how_much_and_which_buffers(tmp_path):
    lines = [f"{name} = T.alloc_shared({size}, 'float32')" for name, size in (("one", 30000), ("other", 20000))]
    body = kernel(*lines, "T.copy(X[0], one)", "T.copy(X[0], other)", "Y[tx] = one[tx + 1] + other[tx + 1]")
    with pytest.raises(gt.CompileError, match=r"(?s)needs 200\d\d\d bytes.*166912.*`one`: 120000.*`other`: 80000"):
        gt.compile(traced(tmp_path, body), target="sim:sm_80")


@pytest.mark.parametrize("grow", [growing.terms, growing.nested_branches, growing.shared_tiles, growing.launches])
def test_ten_times_the_usual_program_takes_about_ten_times_the_work(grow, tmp_path):
    usual, large = (growing.python_calls(tmp_path, grow(growing.USUAL[grow] * times)) for times in (1, 10))
    assert large < 20 * usual


def test_many_stores_to_one_tensor_are_not_all_compared_in_pairs(tmp_path):
    small, large = (growing.python_calls(tmp_path, growing.statements(count)) for count in (35, 70))
    assert large < 3 * small


def test_a_deep_nest_of_loops_does_not_double_the_work_with_each_level(tmp_path):
    nest = ["@T.macro", "def nest(depth):", "    if depth:", "        for k in T.serial(T.int32(X[depth])):"]
    nest += ["            nest(depth - 1)", "    else:", "        T.gemm(a, a, total)"]
    loop = ["for step in T.Pipelined(2, num_stages=2):", "    T.copy(A[step * 64, 0], a)", "    nest(30)"]
    tiles = "a, total = T.alloc_shared((64, 64), 'float16'), T.alloc_fragment((64, 64), 'float32')"
    body = kernel(tiles, "T.clear(total)", *nest, *loop, STORE)
    assert capped(lambda: gt.compile(traced(tmp_path, body), target="sim:sm_90a").chip.name, SECONDS) == "sm_90a"


def test_a_huge_fragment_stays_in_loops_and_says_so(tmp_path):
    def topics():
        compiled = gt.compile(
            traced(tmp_path, growing.fragment_registers(8192)),
            target="cuda:sm_90a",
            pass_configs={"gt.stream_fragments": False},
        )
        return [each.topic for each in compiled.remarks if each.slow]

    assert "unroll" in capped(topics, SECONDS)


@pytest.mark.parametrize("where", ["sim", "sim:sm_90a"])
def test_an_expression_deeper_than_pythons_stack_gives_its_value(where, tmp_path):
    body = kernel("y = X[tx]", "for k in list(range(1200)):", "    y = X[tx] - y", "Y[tx] = y * 2")
    x = np.random.default_rng(0).integers(-9, 9, 1 << 20).astype(np.float32)
    np.testing.assert_array_equal(run(traced(tmp_path, body), where, x)[:128], 2 * x[:128])


def test_the_manual_states_each_limit():
    page = (Path(__file__).parents[2] / "docs" / "running.md").read_text("utf-8")
    stated = set(re.findall(r"\d[\d,]*\d", page.partition("## Limits")[2]))
    values = [value for name, value in vars(limits).items() if name.isupper() and name not in ("GRID", "INLINE_NODES")]
    values += [*ir.MAX_GRID, OPERAND_REGISTERS, largest_size(ir.INT32)]
    assert {f"{value:,}" for value in values} <= stated
