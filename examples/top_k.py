"""The `count` largest values of each row, largest first, with their columns. Of equal values the first wins."""

import numpy as np

import glasstile as gt
import glasstile.language as T


def top_k(rows, cols, count, band=4, threads=128, dtype="float32"):
    """For short rows, as in routing tokens to experts. A block takes `band` of them."""

    @T.prim_func
    def pick(
        X: T.Tensor((rows, cols), dtype),
        Values: T.Tensor((rows, count), dtype),
        Columns: T.Tensor((rows, count), "int32"),
    ):
        with T.Kernel(T.ceildiv(rows, band), threads=threads) as block:
            x = T.alloc_fragment((band, cols), dtype)
            values, columns = T.alloc_fragment((band, count), dtype), T.alloc_fragment((band, count), "int32")
            T.copy(X[block * band, 0], x)
            T.topk(x, values, columns)
            T.copy(values, Values[block * band, 0])
            T.copy(columns, Columns[block * band, 0])

    return pick


def top_k_of_long_rows(rows, cols, count, chunk=8192, threads=256, dtype="float32"):
    """For rows that no block can hold, as in sampling. One launch picks from each chunk, and a second from those."""
    chunks = T.ceildiv(cols, chunk)

    @T.prim_func
    def pick(
        X: T.Tensor((rows, cols), dtype),
        Values: T.Tensor((rows, count), dtype),
        Columns: T.Tensor((rows, count), "int32"),
    ):
        best, found_at = T.alloc_global((rows, chunks * count), dtype), T.alloc_global((rows, chunks * count), "int32")
        T.annotate_safe_value({X: -T.infinity(dtype)})
        with T.Kernel(chunks, rows, threads=threads) as (part, row):
            x = T.alloc_fragment(chunk, dtype)
            values, places = T.alloc_fragment(count, dtype), T.alloc_fragment(count, "int32")
            T.copy(X[row, part * chunk], x)
            T.topk(x, values, places)
            for i in T.Parallel(count):
                best[row, part * count + i] = values[i]
                found_at[row, part * count + i] = part * chunk + places[i]
        with T.Kernel(rows, threads=threads) as row:
            x = T.alloc_fragment(chunks * count, dtype)
            values, places = T.alloc_fragment(count, dtype), T.alloc_fragment(count, "int32")
            T.copy(best[row, :], x)
            T.topk(x, values, places)
            for i in T.Parallel(count):
                Values[row, i] = values[i]
                Columns[row, i] = found_at[row, places[i]]

    return pick


def check(target):
    for rows, cols, func in ((13, 100, top_k(13, 100, 5)), (2, 700, top_k_of_long_rows(2, 700, 5, 256, 64))):
        x = np.random.default_rng(0).standard_normal((rows, cols)).round(1).astype(np.float32)
        x[1, 2:] = -np.inf
        values, columns = np.full((rows, 5), np.nan, np.float32), np.full((rows, 5), -1, np.int32)
        gt.compile(func, target=target)(x, values, columns)
        expected = np.argsort(-x, axis=1, kind="stable")[:, :5]
        np.testing.assert_array_equal(columns, expected)
        np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 1))


if __name__ == "__main__":
    check("auto")
    print("the results match the reference")
