"""Block-scaled products into fragments: native on sm_120a and sm_100a, and converted to bfloat16 elsewhere."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from scaled_operands import E4M3, E5M2, FP4, operand

import glasstile as gt
import glasstile.language as T
from glasstile.analysis.products import blocks_by_tensor_memory
from glasstile.passes.context import kernel_pass

CHUNKS = "blockscaled_chunk_kmajor"


@dataclass
class Case:
    """With `whole_rows`, a tile of scales has all of k. `held` names what is in fragments."""

    types: tuple = (FP4, FP4)
    sizes: tuple = (16, 16)
    tile: tuple = (128, 32, 128)
    layout: str | None = None
    whole_rows: bool = False
    k_major: tuple = (True, True)
    held: tuple = ()
    threads: int = 128
    loaded: str = ""
    steps: int = 2
    shift: int = 0
    spare_words: int = 0
    word: str = "uint32"

    def words(self, axis):
        depth = self.tile[2] * (self.steps if self.whole_rows else 1) + self.shift
        return -(-depth // (4 * self.sizes[axis])) + self.spare_words

    def function(self):
        (m, n, tk), steps, (a_type, b_type), (a_along, b_along) = self.tile, self.steps, self.types, self.k_major
        k, a_words, b_words, copies = steps * tk, self.words(0), self.words(1), 1 if self.whole_rows else steps
        how = {"sf_a_granularity_k": self.sizes[0], "sf_b_granularity_k": self.sizes[1], "sf_layout": self.layout}

        def tile(name, shape, dtype):
            return (T.alloc_fragment if name in self.held else T.alloc_shared)(shape, dtype)

        @T.prim_func
        def main(
            A: T.Tensor((m, k) if a_along else (k, m), a_type),
            B: T.Tensor((n, k) if b_along else (k, n), b_type),
            SFA: T.Tensor((copies, m, a_words), self.word),
            SFB: T.Tensor((copies, n, b_words), self.word),
            C: T.Tensor((m, n), "float32"),
        ):
            with T.Kernel(1, threads=self.threads):
                a = tile("A", (m, tk) if a_along else (tk, m), a_type)
                b = tile("B", (n, tk) if b_along else (tk, n), b_type)
                sfa, sfb = tile("SFA", (m, a_words), self.word), tile("SFB", (n, b_words), self.word)
                total = T.alloc_fragment((m, n), "float32")
                for step in T.Pipelined(steps, num_stages=2):
                    if self.loaded == "cp.async":
                        T.async_copy(A[0, step * tk], a)
                        T.ptx_wait_group(0)
                    elif self.loaded == "through a tile":
                        relay = T.alloc_shared((m, tk), a_type)
                        T.copy(A[0, step * tk], relay)
                        T.copy(relay, a)
                    elif self.loaded:
                        for i, j in T.Parallel(m, tk):
                            a[i, j] = A[i, step * tk + (j ^ 1 if self.loaded == "swapped" else j)]
                    else:
                        T.copy(A[0, step * tk] if a_along else A[step * tk, 0], a)
                    T.copy(B[0, step * tk] if b_along else B[step * tk, 0], b)
                    T.copy(SFA[step % copies, :, :], sfa)
                    T.copy(SFB[step % copies, :, :], sfb)
                    start = self.shift + step * tk * (self.whole_rows or self.layout == CHUNKS)
                    flips = not a_along, b_along
                    T.mma_gemm_blockscaled(a, b, total, sfa, sfb, *flips, clear_accum=step == 0, k_start=start, **how)
                T.copy(total, C)

        return main

    def run(self, target):
        """Check the result, and return the kernel."""
        rng, k = np.random.default_rng(0), self.steps * self.tile[2]
        tensors, words, values = [], [], []
        for axis, rows in enumerate(self.tile[:2]):
            made = operand(rng, self.types[axis], rows, k + self.shift, self.sizes[axis])
            made = made._replace(codes=made.codes[:, self.shift :], values=made.values[:, self.shift :])
            if not axis and self.loaded == "swapped":
                made = made._replace(codes=made.codes[:, np.arange(k) ^ 1])
            tiles = made.words[None] if self.whole_rows else made.words.reshape(rows, self.steps, -1).swapaxes(0, 1)
            if self.layout == CHUNKS:
                tiles = tiles.reshape(self.steps, -1, 32, tiles.shape[-1]).transpose(0, 3, 2, 1).reshape(tiles.shape)
            tensors.append(made.tensor(self.k_major[axis]))
            words.append(np.ascontiguousarray(tiles).view(self.word))
            values.append(made.values)
        kernel, result = gt.compile(self.function(), target=target), np.full(self.tile[:2], np.nan, np.float32)
        kernel(*tensors, *words, result)
        np.testing.assert_array_equal(result, values[0] @ values[1].T)
        return kernel


def codes(kernel):
    return {each.code for each in kernel.remarks}


def kind_of(kernel):
    return next((each.message.split("::")[1][:-1] for each in kernel.remarks if each.code == "block-scaled"), None)


FORMATS = {
    "nvfp4": Case(whole_rows=True),
    "nvfp4 interleaved": Case(tile=(128, 128, 128), layout=CHUNKS, threads=256, steps=3),
    "mxfp4": Case(sizes=(32, 32)),
    "mxfp8": Case((E4M3, E5M2), (32, 128), whole_rows=True, word="int32"),
}
KINDS = {"nvfp4": "mxf4nvf4", "nvfp4 interleaved": "mxf4nvf4", "mxfp4": "mxf4", "mxfp8": "mxf8f6f4"}


def test_chips_without_the_instructions_convert(target):
    """The example checks NVFP4 on every target."""
    kernel = Case((FP4, E5M2), (32, 64), (64, 16, 64), whole_rows=True).run(target)
    assert len(codes(kernel) & {"converted-block-scales", "block-scaled"}) == 1


@pytest.mark.parametrize("chip", ["sm_120a", "sm_100a"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_has_its_instruction_and_assembles(chip, name):
    kernel = FORMATS[name].run(f"sim:{chip}")
    assert kind_of(kernel) == KINDS[name] and ".block_scale" in kernel.stages["ptx"]
    assert ("tcgen05.cp" in kernel.stages["ptx"]) == (chip == "sm_100a")
    assert codes(kernel).isdisjoint({"converted-block-scales", "staged-operand"})
    assert name != "nvfp4 interleaved" or kernel.predict().launches[0].shares["tensor"] > 0
    assert "cp.async.bulk.tensor" in kernel.stages["ptx"] and kernel.resources[0].spill_bytes == 0


# With the instruction on sm_120a and on sm_100a, where `None` is the conversion.
FORMS = {
    "float4 by fp8": (Case((FP4, E4M3), (32, 32)), "mxf8f6f4", "mxf8f6f4"),
    "coarse mxfp4": (Case(sizes=(128, 64), tile=(128, 16, 64), whole_rows=True), "mxf4", "mxf8f6f4"),
    "mxfp4 from mid-word": (
        Case(sizes=(32, 32), tile=(128, 16, 64), whole_rows=True, shift=32),
        "mxf8f6f4",
        "mxf8f6f4",
    ),
    "nvfp4 from mid-word": (Case(tile=(128, 16, 64), whole_rows=True, shift=16), None, None),
    "transposed": (Case(k_major=(False, False), tile=(32, 32, 64)), "mxf4nvf4", None),
    "transposed fp8": (Case((E4M3, E4M3), (32, 32), k_major=(True, False)), "mxf8f6f4", "mxf8f6f4"),
    "fragments": (Case(held=("A", "SFA", "SFB"), tile=(128, 16, 64)), "mxf4nvf4", "mxf4nvf4"),
    "fp8 fragment": (Case((E5M2, E4M3), (32, 32), held=("A",)), "mxf8f6f4", "mxf8f6f4"),
    "loaded by a loop": (Case(loaded="by a loop", tile=(128, 16, 64)), "mxf4nvf4", "mxf4nvf4"),
    "a loop that swaps halves": (Case(loaded="swapped", tile=(128, 16, 64)), "mxf4nvf4", "mxf4nvf4"),
    "loaded by cp.async": (Case(loaded="cp.async", tile=(32, 16, 64)), "mxf4nvf4", None),
    "loaded by a relay": (Case(sizes=(32, 32), loaded="through a tile", held=("A",), tile=(64, 16, 128)), "mxf4", None),
    "a fragment that swaps halves": (Case(loaded="swapped", held=("A",), tile=(64, 16, 64)), "mxf4nvf4", None),
    "padded": (Case(tile=(24, 20, 64), threads=64), "mxf4nvf4", None),
    "two bands": (Case(tile=(256, 144, 64), threads=256), "mxf4nvf4", "mxf4nvf4"),
    "no whole warpgroup": (Case(tile=(128, 16, 64), threads=64), "mxf4nvf4", None),
}


LEFT_OUT = {  # what the other chip covers
    "sm_120a": {"transposed fp8", "two bands", "no whole warpgroup"},
    "sm_100a": {
        "loaded by a relay",
        "a fragment that swaps halves",
        "float4 by fp8",
        "nvfp4 from mid-word",
        "transposed",
        "loaded by a loop",
        "a loop that swaps halves",
    },
}


@pytest.mark.parametrize(
    ("chip", "name"), [(chip, x) for chip, left in LEFT_OUT.items() for x in FORMS if x not in left]
)
def test_other_forms_of_operands(chip, name):
    kernel, kind = FORMS[name][0].run(f"sim:{chip}"), FORMS[name][1 + (chip == "sm_100a")]
    assert kind_of(kernel) == kind and ("converted-block-scales" in codes(kernel)) == (kind is None)
    assert not name.startswith("loaded by") or not kind or "staged-operand" not in codes(kernel)


def test_the_columns_of_the_scales_count_for_occupancy():
    """256 columns of sums would let two blocks share a multiprocessor."""
    found = []

    @kernel_pass()
    def count(kernel, context):
        found.append(blocks_by_tensor_memory(kernel))
        return kernel

    with gt.insert_pass(count, after="infer_layouts"):
        gt.compile(Case(tile=(128, 256, 64), threads=256, steps=1).function(), target="sim:sm_100a").stages["source"]
    assert found == [1]


@pytest.mark.parametrize("where", ["sim", "sim:sm_120a", "sim:sm_100a"])
def test_the_ends_of_the_scales_range_and_nan(where):
    """2**-127 times 2**127 is 1, and the byte 255 is NaN. The instructions round 2**24 + 3 towards zero."""
    a, b = np.zeros((128, 128), ml_dtypes.float8_e4m3fn), np.zeros((16, 128), ml_dtypes.float8_e4m3fn)
    a[:, 0], a[:, 32], b[:, :33:32] = 1, 3, 1
    sfa, sfb = np.full((1, 128, 4), 127, np.uint8), np.full((1, 16, 4), 127, np.uint8)
    sfa[0, :, 0], sfb[0, :, 0], sfa[0, 1, 0], sfa[0, 2, 3] = 0, 254, 24, 255
    result, case = np.zeros((128, 16), np.float32), Case((E4M3, E4M3), (32, 32), (128, 16, 128), steps=1)
    gt.compile(case.function(), target=where)(a, b, sfa.view("<u4"), sfb.view("<u4"), result)
    np.testing.assert_array_equal(result[:3, 0], [4, 2**24 + (4 if where == "sim" else 2), np.nan])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case(whole_rows=True, spare_words=-2), "elements 128 to 255 lie outside"),
        (Case((E4M3, E4M3), (32, 32), (128, 32, 96), CHUNKS, steps=4), "elements 96 to 191 lie outside"),
    ],
)
def test_a_loop_that_runs_past_its_scales_is_refused_for_a_gpu(case, words):
    with pytest.raises(gt.CompileError, match=words) as caught:
        gt.compile(case.function(), target="cuda:sm_120a")
    assert "T.mma_gemm_blockscaled" in caught.value.locations[0].text


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case(layout="by columns"), "'rowmajor' or"),
        (Case(layout=CHUNKS, spare_words=2), "needs 128 x 2 words"),
        (Case(layout=CHUNKS, tile=(48, 32, 64)), "multiples of 32 rows"),
        (Case(spare_words=-1), "needs 128 x 2 words"),
        (Case(shift=64, spare_words=-1), "needs 128 x 3 words"),
        (Case(sizes=(32, 16)), "must be 16"),
        (Case((E4M3, E4M3)), "both operands float4"),
        (Case(sizes=(48, 48)), "a multiple of 32"),
        (Case(tile=(128, 32, 32)), "multiple of 64"),
        (Case(("float16", "float16"), (32, 32)), "fp8 or float4"),
        (Case(word="uint8"), "T.view"),
    ],
)
def test_wrong_scales_are_refused_at_their_line(case, words):
    with pytest.raises(gt.CompileError, match=words) as caught:
        gt.compile(case.function(), target="sim")
    assert "T.mma_gemm_blockscaled" in caught.value.locations[0].text
