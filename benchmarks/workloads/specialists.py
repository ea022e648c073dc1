"""Plain attention and the examples, against the fastest hand-written library for each job.

The libraries are peers and no dependencies: each is imported only when its row runs. ../README.md lists them.
"""

from functools import partial

import torch
from attentions import TILINGS, attention
from example_data import block_scaled_operands, example, half, int4_weights
from fp8_block_scaled import fp8_block_scaled
from harness import REFERENCE, WORKLOADS, Case, normal
from mla_decode import mla_decode


def attention_case(batch, length, width, causal):
    heads = 2048 // width

    def data():
        from fa3_fwd_interface import flash_attn_func

        q, k, v, out = (normal(batch, length, heads, width) for _ in range(4))
        return (q, k, v, out), {"FlashAttention-3": lambda: flash_attn_func(q, k, v, causal=causal)}

    tilings = TILINGS[width > 128 :] + [(192, 128, 2, 384)] * (width <= 64)
    tilings += {64: [(192, 192, 2, 384)], 128: [(128, 176, 2, 256)], 256: [(128, 80, 2, 256)]}[width]  # the peer's
    return Case([partial(attention, batch, length, heads, heads, width, t, causal) for t in tilings], data)


def mla_case(batch, length, heads=128):
    def data():
        import flash_mla

        q, cache = half(batch, 1, heads, 576), half(batch, length, 576)
        pages = cache.view(-1, 64, 1, 576).bfloat16()
        table = torch.arange(len(pages), device="cuda", dtype=torch.int32).view(batch, -1)
        lengths = torch.full((batch,), length, device="cuda", dtype=torch.int32)
        given = (q.bfloat16(), pages, table, lengths, 512, flash_mla.get_mla_metadata()[0])
        parts = [each.contiguous() for whole in (q[:, 0], cache) for each in (whole[..., :512], whole[..., 512:])]
        peers = {"FlashMLA": lambda: flash_mla.flash_mla_with_kvcache(*given, use_legacy=True)[0][:, 0]}
        return (*parts, half(batch, heads, 512)), peers

    tilings = (((64, 64), 2), ((64, 32), 4))
    return Case([partial(mla_decode, batch, heads, length, tile=tile, stages=stages) for tile, stages in tilings], data)


def fp8_case(m, n, k):
    def data():
        import deep_gemm

        a, b, scale_a, scale_b, _ = args = block_scaled_operands(m, n, k)
        theirs = normal(m, n)

        def peer():
            deep_gemm.fp8_gemm_nt((a, scale_a.T), (b, scale_b), theirs)
            return theirs

        return args, {"DeepGEMM": peer}

    tilings = [((256, 128), 3, 256), ((128, 256), 3, 256), ((128, 192), 4, 256), ((128, 128), 5, 256)]
    if m <= 128:
        tilings = [((64, 128), 8, 128), ((64, 112), 8, 128), ((128, 64), 8, 256), ((128, 56), 8, 256)]
    return Case([partial(fp8_block_scaled, m, n, k, *t) for t in tilings], data)


INT4_TILINGS = {  # the example's own comes first
    1: [((8, 64, 256), 4, 128), ((8, 64, 128), 6, 128), ((8, 128, 256), 4, 256)],
    16: [((16, 64, 256), 3, 128), ((16, 64, 128), 6, 128), ((16, 128, 256), 4, 256)],
    128: [((128, 128, 128), 4, 256), ((128, 256, 64), 6, 256)],
    2048: [((256, 128, 64), 4, 256), ((256, 128, 128), 3, 256), ((128, 256, 64), 6, 256)],
}


def int4_case(m, n=28672, k=8192):
    """Both sides prepack the weights."""

    def data():
        from humming.layer import HummingLayer
        from int4_linear import GROUP, prepack

        a, (w, scale, wide) = half(m, k), int4_weights(n, k)
        config = {"dtype": "int4", "group_size": GROUP}
        layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.float16).cuda()
        layer.load_from_unquantized(wide)  # it quantises and packs in its own way, so only its time is compared
        layer.transform()
        nibbles = torch.stack([w & 15, w >> 4], -1).view(n, k)
        packed = (torch.tensor(each, device="cuda") for each in prepack(nibbles.cpu().numpy(), scale.cpu().numpy()))
        return (a, *packed, half(m, n)), {REFERENCE: lambda: a @ wide.T, "Humming": lambda: layer(a)}

    return Case([partial(example("int4_linear"), m, n, k, *t) for t in INT4_TILINGS[m]], data)


WORKLOADS |= {
    "plain attention 4096 d128": lambda: attention_case(4, 4096, 128, False),
    "plain attention 4096 d128 causal": lambda: attention_case(4, 4096, 128, True),
    "plain attention 4096 d64": lambda: attention_case(4, 4096, 64, False),
    "plain attention 8192 d256 causal": lambda: attention_case(2, 8192, 256, True),
    "MLA 64x8192": lambda: mla_case(64, 8192),
    "MLA 8x16384": lambda: mla_case(8, 16384),
    "fp8 block scales 4096x7168x16384": lambda: fp8_case(4096, 7168, 16384),
    "fp8 block scales 4096x24576x1536": lambda: fp8_case(4096, 24576, 1536),
    "fp8 block scales 128x7168x16384": lambda: fp8_case(128, 7168, 16384),
    **{f"int4 weights {m}x28672x8192": partial(int4_case, m) for m in INT4_TILINGS},
}
