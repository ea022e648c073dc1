"""Expressions, names and control flow mean what they mean in Python."""

import types

import numpy as np
import pytest
from language_helpers import POISON, integers, run

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.language.tracer.values import Value


def typed(dtype):
    return Value(ir.Var("x", ir.DTYPES[dtype]))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (typed("float16") + typed("bfloat16"), "float16"),
        (typed("float16") * typed("float64"), "float64"),
        (typed("float16") * typed("int64"), "float16"),
        (typed("float16") * 1.5, "float32"),
        (typed("float16") * 2, "float16"),
        (typed("int32") + typed("uint32"), "uint32"),
        (typed("int64") + typed("uint32"), "int64"),
        (typed("int8") + typed("int8"), "int8"),
        (typed("uint8") * 1, "int32"),
        (typed("uint8") & 15, "uint8"),
        (typed("int8") & 255, "int32"),
        (typed("uint8") >> 4, "uint8"),
        (typed("uint32") ^ 0xFFFFFFFF, "uint32"),
        (typed("int32") + (1 << 40), "int64"),
        (typed("bool") + typed("bool"), "int32"),
        (np.float32(2) * typed("int32"), "float32"),
        (T.max(typed("float16"), 0), "float16"),
        (T.if_then_else(typed("bool"), 0, typed("bfloat16")), "bfloat16"),
        (T.sigmoid(typed("float16")), "float16"),
        (T.reinterpret(typed("uint16") << 7, "float16"), "float16"),
    ],
)
def test_promotion(result, expected):
    assert result.dtype == expected


def test_types_are_strings_with_many_spellings():
    assert {"float16": 1}[T.float16] == 1 and (T.float16.bits, T.float16.bytes) == (16, 2)
    spellings = {"float": "float32", "uchar": "uint8", "e4m3_float8": "float8_e4m3fn", int: "int32", np.int8: "int8"}
    assert all(T.dtype(given) == name for given, name in spellings.items())


def test_integer_functions_work_on_python_numbers():
    results = T.ceildiv(7, 2), T.floordiv(-7, 2), T.truncdiv(-7, 2), T.truncmod(-7, 2), T.clamp(9, 0, 4)
    assert results == (4, -4, -3, -1, 4) and T.index_to_coordinates(23, (2, 3, 4)) == [1, 2, 3]


def test_operators_follow_python(target):
    def results(a, b):
        return a // b, a % b, a**3, abs(a), -a ^ b, ~a >> 2, divmod(a, 7)[1]

    def body(A, B, Out):
        for i in T.Parallel(64):
            a, b = A[i], B[i]
            more = min(a, b, 3), max([a, b]), -9 < a <= b, a in (1, 2, 3), not a, (a > 0 and b > 0) or a < -30
            for row, value in enumerate((*results(a, b), *more, any(x > 40 for x in (a, b)))):
                Out[row, i] = value

    a, b = integers(64), integers(2, 64)[0] | 1
    more = np.minimum(np.minimum(a, b), 3), np.maximum(a, b), (-9 < a) & (a <= b), np.isin(a, (1, 2, 3)), a == 0
    expected = [*results(a, b), *more, (a > 0) & (b > 0) | (a < -30), (a > 40) | (b > 40)]
    np.testing.assert_array_equal(run(body, a, b, shape=(14, 64), target=target), expected)


def test_float_functions(target):
    def body(A, Out):
        for i in T.Parallel(32):
            x = A[i]
            for row, value in enumerate((x % -1.5, x // 0.5, x**2, abs(x) ** 1.5, T.sigmoid(x), T.__exp(x), round(x))):
                Out[row, i] = value

    x = integers(32).astype(np.float32) / 8
    expected = [x % -1.5, x // 0.5, x**2, abs(x) ** 1.5, 1 / (1 + np.exp(-x)), np.exp(x), x.round()]
    np.testing.assert_allclose(run(body, x, shape=(7, 32), dtype="float32", target=target), expected, rtol=1e-5)


def test_loops_count_as_range_does(target):
    def body(A, Out):
        t = T.get_thread_binding()
        total = T.alloc_var("int32")
        for i in range(A[t], 3, -4):
            total += i
        for i in T.serial(-7, 9, A[t] | 1):
            if i == 0:
                continue
            if i > 5:
                break
            total += i * 100
        for i, j in T.grid(2, 3):
            total += i * j
        left = T.alloc_var("int32", abs(A[t]))
        while left > 1:
            left //= 2
            total += 1000
        Out[t] = total

    a = integers(32, low=-9, high=30)
    expected = [
        sum(range(x, 3, -4)) + 100 * sum(i for i in range(-7, 9, x | 1) if i <= 5) + 3
        + 1000 * max(abs(x).bit_length() - 1, 0)
        for x in a.tolist()
    ]  # fmt: skip
    np.testing.assert_array_equal(run(body, a, shape=(32,), target=target), expected)


def test_compile_time_control_flow_runs_in_python():
    def body(Out):
        width, total = 8, 0
        while width > 1:
            total += width
            width //= 2
        for step in [1, 2, 3, 4]:
            if step == 2:
                continue
            if step == 4:
                break
            total += 100 * step
        Out[0] = total

    assert run(body, shape=(1,)) == 414


def test_names_hold_values_and_variables_hold_places(target):
    def body(A, Out):
        t = T.get_thread_binding()
        v, w = T.alloc_var("int32", A[t]), T.alloc_var("int32", init=7)
        before, kept = v, []
        kept.append(w)
        v, w = w, v
        pair = [T.alloc_var("int32") for _ in range(2)]
        state = types.SimpleNamespace(total=pair[0])

        @T.macro
        def bump():
            nonlocal w
            w += 1

        for k in range(3):
            pair[1] += k
            state.total += 2
            bump()
        x = before + 1
        if t < 5:
            x = x * 2
            Out[0, t] = x
        else:
            Out[0, t] = x
        Out[1, t], Out[2, t], Out[3, t], Out[4, t] = v, w, kept[0], state.total * 10 + pair[1]

    a = integers(32)
    expected = np.broadcast_arrays((a + 1) * np.where(np.arange(32) < 5, 2, 1), 7, a + 3, 7, 63)
    np.testing.assert_array_equal(run(body, a, shape=(5, 32), target=target), expected)


def test_a_value_may_take_a_buffer_s_name_for_the_rest_of_its_block():
    def body(A, Out):
        for row in T.serial(2):
            first = A[row, 0]
            for i in T.Parallel(4):
                A = first + i
                Out[row, i] = A

    a = integers(2, 1)
    np.testing.assert_array_equal(run(body, a, shape=(2, 4)), a + np.arange(4))


def test_macros_take_values_unless_asked_for_references():
    @T.macro
    def change(place: T.Ref, value, *, by=10):
        place += by
        value += by
        return value

    def body(Out):
        t = T.get_thread_binding()
        v, w = T.alloc_var("int32", 1), T.alloc_var("int32", 2)
        Out[0, t] = t
        Out[1, t] = change(v, w) + change(Out[0, t], w, by=100)
        Out[2, t] = v * 100 + w

    np.testing.assert_array_equal(run(body, shape=(3, 32)), np.broadcast_arrays(np.arange(32) + 100, 114, 1102))


def test_statements_in_a_conditional_expression_run_only_when_chosen(target):
    def body(Out):
        t = T.get_thread_binding()
        count = lambda row: T.atomic_add(Out[row, t], 1, return_prev=True)  # noqa: E731
        Out[3, t] = count(0) if t < 4 else 0
        Out[4, t] = t < 6 and count(1) < 0
        Out[5, t] = T.if_then_else(t < 8, 1, count(2))

    t = np.arange(32)
    counts = [POISON + (t < 4), POISON + (t < 6), POISON + (t >= 8)]
    expected = [*counts, POISON * (t < 4), t < 6, np.where(t < 8, 1, POISON)]
    np.testing.assert_array_equal(run(body, shape=(6, 32), target=target), expected)


def test_a_large_expression_keeps_its_guard():
    def body(A, Out):
        t = T.get_thread_binding()
        tile = T.alloc_shared(8, "int32")
        T.copy(A, tile)
        Out[t] = T.if_then_else(t < 8, sum(tile[t] * k for k in range(200)), -1)

    a = integers(8)
    np.testing.assert_array_equal(run(body, a, shape=(32,)), [*(a * sum(range(200))), *[-1] * 24])


def test_shared_subexpressions_do_not_multiply():
    def mix(x):
        for _ in range(300):
            x = (x ^ (x >> 3)) + (x & 5)
        return x

    def body(A, Out):
        for i in T.Parallel(32):
            Out[i] = mix(A[i])

    a = integers(32)
    np.testing.assert_array_equal(run(body, a, shape=(32,)), mix(a))


def test_only_a_negative_python_integer_counts_from_the_end(target):
    def body(A, Out):
        for i in T.Parallel(8):
            Out[0, i], Out[1, i], Out[2, i] = A[-1], A[i - 8], A[i - 1]
        T.copy(A[-8:], Out[3, :])

    a = integers(16)
    np.testing.assert_array_equal(run(body, a, shape=(4, 8), target=target), [[a[-1]] * 8, [0] * 8, [0, *a[:7]], a[8:]])


def test_the_index_of_a_lone_thread_is_no_constant_index():
    def body(A, Out):
        Out[0] = A[T.get_thread_binding() + 4]

    assert run(body, integers(4), shape=(1,), threads=1) == 0


def test_explicit_branches_need_no_macro():
    def helper(Out, t):
        with T.If(T.And(t > 2, T.Not(t == 9))):
            with T.Then():
                Out[t] = 1
            with T.Else():
                Out[t] = 2

    def body(Out):
        helper(Out, T.get_thread_binding())

    np.testing.assert_array_equal(run(body, shape=(32,)), [2 - (t > 2 and t != 9) for t in range(32)])


def test_threads_have_three_dimensions_and_can_combine_along_one(target):
    def body(A, Out):
        x, y, z = T.get_thread_bindings()
        total = T.alloc_local(1, "int32")
        with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", 0):
            T.evaluate(T.tvm_thread_allreduce(1, A[z, y, x], True, total[0], y))
        Out[z, y, x] = total[0] - A[z, y, x]

    a = integers(2, 4, 8)
    found = run(body, a, shape=a.shape, threads=(8, 4, 2), target=target)
    np.testing.assert_array_equal(found, a.sum(1, keepdims=True) - a)


def test_and_and_or_of_numbers_give_a_number_as_in_python(target):
    def body(A, Out):
        t = T.get_thread_binding()
        Out[0, t] = A[t] or 7
        Out[1, t] = A[t] and t

    a = integers(32, low=-2, high=3)
    expected = [[each or 7 for each in a], [each and t for t, each in enumerate(a)]]
    np.testing.assert_array_equal(run(body, a, shape=(2, 32), target=target), expected)


def test_a_run_time_assert_stops_the_kernel():
    def body(A, Out):
        assert A[0] < 0, "not negative"

    with pytest.raises(gt.KernelFault, match="not negative"):
        run(body, np.ones(1, np.int32), shape=(1,))


def test_prints_keep_their_text_values_and_tiles(capsys):
    @T.prim_func
    def main(A: T.Tensor((4, 4), "int32")):
        with T.Kernel(1):
            t = T.get_thread_binding()
            print("while tracing", 3)
            print(f"t={t} of {128:x}", A[0, 0])
            print("tile", A[1:3, :])
            T.print(t, "index", block=0, thread=5)
            T.breakpoint()

    mixed, tile, chosen, stop = main.program.kernels[0].body
    assert capsys.readouterr().out == "while tracing 3\n"
    assert mixed.values == ("t=", ir.THREAD, " of 80 ", ir.Load(main.program.params[0], (0, 0)))
    assert (tile.message, tile.region.extents) == ("tile", (2, 4))
    assert (chosen.message, chosen.block, chosen.thread) == ("index", (0,), 5)
    assert stop.names == ("A", "t")
