"""Bank conflicts and sectors, against cases worked out by hand from the hardware's rules."""

import inspect

import numpy as np
import pytest

import glasstile as gt
import glasstile.language as T
from glasstile import ir
from glasstile.isa.chips import CHIPS
from glasstile.tools.inspect import banks

READ, WRITE, ATOMIC = ir.Mode.READ, ir.Mode.WRITE, ir.Mode.ATOMIC
LANE, WAVE = np.arange(32), np.arange(64)
CHIP_TARGETS = ["sim", "sim:sm_80", "cuda:sm_90a"]


def request(addresses):
    """A negative address is an idle lane."""
    return addresses[None], addresses[None] >= 0


@pytest.mark.parametrize(
    ("addresses", "width", "mode", "expected"),
    [
        (LANE * 4, 4, READ, [1]),
        (LANE * 8, 4, READ, [2]),  # lanes 0 and 16 meet in bank 0
        (LANE * 12, 4, READ, [1]),  # 3 words apart, and 3 is odd
        (LANE * 128, 4, WRITE, [32]),
        (LANE * 132, 4, WRITE, [1]),
        (LANE * 0, 4, READ, [1]),  # a broadcast
        (LANE % 2 * 128, 4, READ, [2]),  # two broadcasts from one bank
        (LANE * 0, 4, ATOMIC, [32]),
        (LANE, 1, READ, [1]),  # four lanes to a word
        (LANE * 64, 2, READ, [16]),  # banks 0 and 16
        (np.where(LANE < 5, LANE * 128, -1), 4, READ, [5]),
        (LANE * 8, 8, READ, [1, 1]),  # half a warp at a time
        (LANE * 16, 8, READ, [2, 2]),
        (LANE % 16 * 8 + LANE // 16 * 1024, 8, WRITE, [1, 1]),  # the halves share banks, but never a phase
        (LANE // 2 * 8, 8, READ, [1]),  # pairs that read the same are served together
        (LANE // 2 * 8, 8, WRITE, [1, 1]),
        (LANE * 16, 16, READ, [1] * 4),  # a quarter at a time
        (LANE * 64, 16, WRITE, [4] * 4),
        (LANE * 128, 16, READ, [8] * 4),
        (LANE * 128 + LANE % 8 * 16, 16, READ, [1] * 4),  # the 128-byte swizzle
        (np.where(LANE < 8, LANE * 16, -1), 16, WRITE, [1]),
    ],
)
def test_the_passes_of_each_phase(addresses, width, mode, expected):
    assert banks.phase_passes(*request(addresses), width, mode, CHIPS["sm_90a"]).tolist() == expected


@pytest.mark.parametrize(
    ("addresses", "width", "expected"),
    [(WAVE * 4, 4, [1, 1]), (WAVE * 128, 4, [32, 32]), (WAVE % 32 * 4 + WAVE // 32 * 1024, 4, [1, 1])],
)
def test_a_wave_is_served_by_halves(addresses, width, expected):
    assert banks.phase_passes(*request(addresses), width, READ, CHIPS["gfx942"]).tolist() == expected


@pytest.mark.parametrize(
    ("addresses", "width", "expected"),
    [
        (LANE * 4, 4, (4, 4)),
        (LANE * 4 + 4, 4, (5, 4)),
        (LANE * 8, 4, (8, 4)),
        (LANE * 128, 4, (32, 4)),
        (LANE * 0, 4, (1, 1)),
        (LANE[::-1] * 2, 2, (2, 2)),
        (LANE * 16, 16, (16, 16)),
        (np.where(LANE < 9, LANE * 4, -1), 4, (2, 2)),
    ],
)
def test_sectors_against_the_ideal(addresses, width, expected):
    assert banks.sectors(*request(addresses), width) == expected


def test_runs_of_a_bulk_copy_share_the_sector_between_them():
    assert banks.bulk_sectors(np.array([16, 64, 1024]), 48) == (6, 5)  # bytes 16 to 112, and 1024 to 1072


def transpose(padding):
    @T.prim_func
    def turn(A: T.Tensor((64, 64), "float32"), B: T.Tensor((64, 64), "float32")):
        with T.Kernel(2, 2, threads=(32, 32)) as (x, y):
            tile = T.alloc_shared((32, 32 + padding), "float32")
            column, row = T.get_thread_binding(0), T.get_thread_binding(1)
            tile[row, column] = A[y * 32 + row, x * 32 + column]
            B[x * 32 + row, y * 32 + column] = tile[column, row]

    return turn


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(index for index, line in enumerate(lines) if text in line)


def counts(records):
    return [(each.bank_conflicts, each.global_sectors, each.ideal_sectors) for each in records]


@pytest.mark.parametrize("where", [*CHIP_TARGETS, "sim:gfx942"])
@pytest.mark.parametrize(("padding", "ways"), [(0, 32), (1, 1), (2, 2), (8, 8)])
def test_a_transposition_by_line(where, padding, ways):
    """Each of the 128 rows of 32 lanes moves 4 sectors, and reads a column in `ways` passes."""
    a, b = np.ones((64, 64), np.float32), np.zeros((64, 64), np.float32)
    fill, drain = gt.compile(transpose(padding), target=where).traffic(a, b)
    assert (fill.file, fill.line, drain.line) == (__file__, line_of(transpose, "= A["), line_of(transpose, "= tile["))
    assert counts([fill, drain]) == [(0, 512, 512), (128 * (ways - 1), 512, 512)]
    assert (drain.shared_passes, drain.worst_conflict, set(drain.buffers)) == (128 * ways, ways, {"tile", "B"})
    assert not b.any(), "it runs on copies"


n = T.dynamic("n")


@T.prim_func
def gather(Index: T.Tensor((n,), "int32"), X: T.Tensor((1024,), "float32"), Y: T.Tensor((n,), "float32")):
    with T.Kernel(T.ceildiv(n, 32), threads=32) as block:
        at = block * 32 + T.get_thread_binding()
        if at < n:
            source = Index[at]
            value = X[source]
            Y[at] = value


@pytest.mark.parametrize(
    ("index", "touched", "ideal"), [(np.arange(64), 8, 8), (np.arange(64) * 16, 64, 8), (np.arange(40) * 0, 2, 2)]
)
def test_the_counts_follow_the_data_and_leave_out_idle_lanes(index, touched, ideal):
    records = gt.compile(gather, out_idx=2, target="sim").traffic(index.astype(np.int32), np.zeros(1024, np.float32))
    dense = len(index) // 8
    assert counts(records) == [(0, dense, dense), (0, touched, ideal), (0, dense, dense)]


def test_an_unaligned_view_and_a_torch_tensor():
    torch = pytest.importorskip("torch")
    index, x = torch.arange(32, dtype=torch.int32), torch.zeros(1025)[1:]
    assert counts(gt.compile(gather, out_idx=2, target="cuda:sm_80").traffic(index, X=x))[1] == (0, 5, 4)


def product(size, depth):
    @T.prim_func
    def matmul(A: T.Tensor((size, depth), "float16"), C: T.Tensor((size, size), "float32")):
        with T.Kernel(size // 64, size // 64, threads=128) as (x, y):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for step in T.Pipelined(depth // 64, num_stages=2):
                T.copy(A[y * 64, step * 64], left)
                T.copy(A[x * 64, step * 64], right)
                T.gemm(left, right, total, transpose_B=True)
            T.copy(total, C[y * 64, x * 64])

    return matmul


@pytest.mark.parametrize("where", CHIP_TARGETS)
def test_the_loop_of_a_swizzled_product_wastes_nothing(where):
    """By cp.async and ldmatrix, or by TMA and wgmma: 4 blocks load 3 tiles of 256 sectors on each line."""
    records = gt.compile(product(128, 192), out_idx=1, target=where).traffic(np.ones((128, 192), np.float16))
    *loop, store = counts(records)
    assert (loop, store[1:]) == ([(0, 3072, 3072), (0, 3072, 3072), (0, 0, 0)], (2048, 2048))


def test_chosen_blocks_alone_are_counted():
    kernel = gt.compile(transpose(0), out_idx=1, target="sim", sim=gt.SimOptions(blocks=[(1, 1, 0)]))
    assert counts(kernel.traffic(np.ones((64, 64), np.float32))) == [(0, 128, 128), (32 * 31, 128, 128)]


def test_a_family_counts_the_variant_that_it_launches():
    def strided(step):
        @T.prim_func
        def take(X: T.Tensor((n,), "float32")):
            with T.Kernel(1, threads=32):
                X[T.get_thread_binding() * step] = 0

        return take

    kernel = gt.compile(gt.dispatch([({"n": 32}, strided(1)), ({}, strided(8))]), target="sim")
    assert [counts(kernel.traffic(np.ones(size, np.float32))) for size in (32, 256)] == [[(0, 4, 4)], [(0, 32, 4)]]


def test_wrong_arguments_are_refused():
    with pytest.raises(gt.ArgumentError, match="`A` has dtype float64"):
        gt.compile(transpose(0), out_idx=1, target="sim").traffic(np.ones((64, 64)))


@pytest.mark.parametrize("where", ["sim", "sim:sm_90a"])
def test_counting_neither_prints_nor_stops(where, capsys, monkeypatch):
    @T.prim_func
    def loud(A: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            T.print(A[0:4])
            T.breakpoint()
            A[T.get_thread_binding()] = 1

    monkeypatch.setattr("pdb.Pdb.__init__", lambda *_, **__: pytest.fail("a debugger was opened"))
    records = gt.compile(loud, target=where).traffic(np.zeros(32, np.int32))
    assert (counts(records), capsys.readouterr().out) == ([(0, 4, 4)], "")


def test_the_dump_needs_no_arguments(capsys):
    gt.compile(transpose(0), target="sim", dump=["bank_conflict"])
    assert "tile[column, row]    992 bank conflicts in 1024 passes, up to 32-way" in capsys.readouterr().err


def test_a_sample_of_a_persistent_kernel_is_its_first_tile(capsys):
    kernel = gt.compile(product(4096, 128), target="sim:sm_90a", dump=["bank_conflict"])
    assert any(each.topic == "persistent" for each in kernel.remarks)
    assert "\nblock 0 on tensors of zeros:\n" in capsys.readouterr().err


def test_a_sample_of_an_endless_kernel_ends_and_says_where(capsys):
    @T.prim_func
    def spin(Flag: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            turns = T.alloc_var("int32", 0)
            while turns >= 0:
                turns += 1
            Flag[0] = turns

    gt.compile(spin, target="sim", dump=["bank_conflict"])
    assert "for its first 20,000 loop iterations" in capsys.readouterr().err
