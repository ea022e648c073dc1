"""The examples, against the vendor's libraries. Every launch starts its own sums from zero."""

import math
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from example_data import block_scaled_operands, example, half, int4_weights
from fp8_block_scaled import BLOCK
from harness import WORKLOADS, Case, normal
from torch.nn.attention import SDPBackend, sdpa_kernel

BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


def attend(backend, *args, **options):
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*args, **options)


def attentions(*args, **options):
    return {name: partial(attend, backend, *args, **options) for name, backend in BACKENDS.items()}


def matmul_case(m, n, k, dtype):
    def data():
        a, b, c = normal(m, k, dtype=dtype), normal(n, k, dtype=dtype), half(m, n)
        one = torch.ones((), device="cuda")
        scaled = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=c.dtype)
        return (a, b, c), {"cuBLAS": (lambda: a @ b.T) if a.itemsize == 2 else scaled}

    tk = 128 // getattr(torch, dtype).itemsize
    tilings = [((128, 256, tk), 3, 256), ((256, 128, tk), 3, 256), ((128, 128, tk), 4, 128), ((64, 128, tk), 5, 128)]
    tilings.append(((144, 256, tk), 3, 256))
    return Case([partial(example("matmul"), m, n, k, *t, dtype=dtype) for t in tilings], data)


def attention_case(batch, length, width, causal):
    heads = 2048 // width

    def data():
        q, k, v, out = (half(batch, heads, length, width) for _ in range(4))
        return (q, k, v, out), attentions(q, k, v, is_causal=causal)

    tilings = [((128, 128), 2, 256), ((128, 64), 2, 256), ((64, 64), 2, 128)] + [((192, 128), 2, 384)] * (width <= 64)
    return Case([partial(example("attention"), batch, heads, length, width, causal, *t) for t in tilings], data)


def decode_case(batch, length, splits):
    def data():
        q, out = half(batch, 8, 4, 128), half(batch, 8, 4, 128)
        k, v = half(batch, 8, length, 128), half(batch, 8, length, 128)
        part, mass = normal(batch, 8, 4, splits, 128, dtype="float32"), normal(batch, 8, 4, splits, dtype="float32")
        return (q, k, v, part, mass, out), attentions(q, k, v)

    return Case([partial(example("decode"), batch, 8, 4, length, 128, splits, tk) for tk in (64, 128)], data)


def rmsnorm_case(rows, cols):
    def data():
        x, w = half(rows, cols), half(cols)
        return (x, w, half(rows, cols)), {"PyTorch": lambda: F.rms_norm(x, (cols,), w, 1e-6)}

    return Case([partial(example("rmsnorm"), rows, cols, 1, threads) for threads in (128, 256, 512)], data)


def int4_case(m, n, k):
    def data():
        a, (w, scale, wide) = half(m, k), int4_weights(n, k)
        return (a, w, scale, half(m, n)), {"cuBLAS fp16": lambda: a @ wide.T}

    tilings = [((16, 64, 128), 4, 128), ((16, 64, 256), 4, 128), ((16, 128, 256), 3, 256)]
    return Case([partial(example("int4_matmul"), m, n, k, *t) for t in tilings], data)


def attention_backward_case(batch, length, width):
    heads = 2048 // width

    def data():
        q, k, v, dout, dq, dk, dv = (half(batch, heads, length, width) for _ in range(7))
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]

        def gradient_by(name):
            out = attend(BACKENDS[name], *leaves)
            return lambda: torch.autograd.grad(out, leaves, dout, retain_graph=True)[0]

        vendors = {"FlashAttention-2": gradient_by("FlashAttention-2")}
        with suppress(RuntimeError):  # not every build of PyTorch has it
            vendors["cuDNN"] = gradient_by("cuDNN")
        out = F.scaled_dot_product_attention(q, k, v)
        scores = (a.float() @ b.float().T / math.sqrt(width) for a, b in zip(q.flatten(0, 1), k.flatten(0, 1)))
        log_mass = torch.stack([each.logsumexp(-1) for each in scores]).view(batch, heads, length) / math.log(2)
        delta, dq_sum = torch.empty_like(log_mass), torch.empty_like(q, dtype=torch.float32)
        return (q, k, v, out, log_mass, dout, delta, dq_sum, dv, dk, dq), vendors

    tilings = [((64, 128), 2, 256), ((64, 64), 2, 128) if width <= 64 else ((32, 128), 2, 256)]
    tilings.append(((128 if width <= 64 else 80, 128), 2, 256))  # FlashAttention-3's
    return Case([partial(example("attention_backward"), batch, heads, length, width, False, *t) for t in tilings], data)


def mla_case(batch, length):
    def data():
        q, q_rope, out = half(batch, 128, 512), half(batch, 128, 64), half(batch, 128, 512)
        cache, k_rope = half(batch, length, 512), half(batch, length, 64)
        queries, keys = torch.cat([q, q_rope], -1) / math.sqrt(576), torch.cat([cache, k_rope], -1)
        return (q, q_rope, cache, k_rope, out), {"cuBLAS and softmax": lambda: (queries @ keys.mT).softmax(-1) @ cache}

    tilings = (((64, 64), 2), ((64, 32), 4))
    return Case(
        [partial(example("mla_decode"), batch, 128, length, tile=tile, stages=stages) for tile, stages in tilings], data
    )


def convolution_case(images, side, channels, filters):
    def data():
        x, y = half(images, side, side, channels), half(images, side, side, filters)
        w = half(3, 3, channels, filters) / math.sqrt(9 * channels)
        x_nchw, w_nchw = x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)
        return (x, w, y), {"cuDNN": lambda: F.conv2d(x_nchw, w_nchw, padding=1).permute(0, 2, 3, 1)}

    tilings = [((128, 256, 64), 3, 256), ((128, 128, 64), 3, 128), ((192, 128, 64), 3, 128)]
    return Case([partial(example("convolution"), images, side, channels, filters, 3, 1, 1, *t) for t in tilings], data)


def fp8_block_scaled_case(m, n, k):
    def data():
        a, b, scale_a, scale_b, c = args = block_scaled_operands(m, n, k)
        wide_a = (a.float() * scale_a.T.repeat_interleave(BLOCK, 1)).half()
        wide_b = (b.float() * scale_b.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)).half()
        # This one needs Hopper, and a PyTorch built for CUDA 12.9 or newer.
        block_scaled = partial(torch._scaled_mm, a, b.T, scale_a.T, scale_b.T, out_dtype=c.dtype)
        return args, {"cuBLAS fp16": lambda: wide_a @ wide_b.T, "cuBLAS": block_scaled}

    tilings = [((256, 128), 3, 256), ((128, 192), 4, 256), ((128, 128), 4, 256), ((64, 128), 4, 128)]
    return Case([partial(example("fp8_block_scaled"), m, n, k, *t) for t in tilings], data)


def layer_norm_case(rows, cols):
    def data():
        x, w, b, y = half(rows, cols), half(cols), half(cols), half(rows, cols)
        mean, gain = normal(rows, dtype="float32"), normal(rows, dtype="float32")
        return (x, w, b, mean, gain, y), {"PyTorch": lambda: F.layer_norm(x, (cols,), w, b)}

    return Case([partial(example("layer_norm"), rows, cols, 1, threads) for threads in (256, 512)], data)


def softmax_case(rows, cols):
    def data():
        x = half(rows, cols) * 4
        return (x, half(rows, cols)), {"PyTorch": lambda: x.softmax(-1)}

    return Case([partial(example("softmax"), rows, cols, 1, threads) for threads in (256, 512)], data)


def top_k_case(factory, rows, cols, count, tilings):
    def data():
        x = torch.rand(rows, cols, device="cuda").argsort().float()  # no ties, whose order `torch.topk` leaves open
        columns = torch.empty(rows, count, dtype=torch.int32, device="cuda")
        return (x, x.new_empty(rows, count), columns), {"PyTorch": lambda: x.topk(count).indices}

    return Case([partial(factory, rows, cols, count, *each) for each in tilings], data)


WORKLOADS |= {
    "matmul fp16 1024^3": lambda: matmul_case(1024, 1024, 1024, "float16"),
    "matmul fp16 4096^3": lambda: matmul_case(4096, 4096, 4096, "float16"),
    "matmul fp16 8192^3": lambda: matmul_case(8192, 8192, 8192, "float16"),
    "matmul fp16 8192x8192x1024": lambda: matmul_case(8192, 8192, 1024, "float16"),
    "matmul fp16 2000x14336x4096": lambda: matmul_case(2000, 14336, 4096, "float16"),
    "matmul fp8 8192^3": lambda: matmul_case(8192, 8192, 8192, "float8_e4m3fn"),
    "attention 4096 d128": lambda: attention_case(4, 4096, 128, False),
    "attention 4096 d128 causal": lambda: attention_case(4, 4096, 128, True),
    "attention 4096 d64": lambda: attention_case(4, 4096, 64, False),
    "decode 8x8192": lambda: decode_case(8, 8192, 4),
    "rmsnorm 16384x8192": lambda: rmsnorm_case(16384, 8192),
    "int4 16x28672x8192": lambda: int4_case(16, 28672, 8192),
    "attention backward 4096 d64": lambda: attention_backward_case(4, 4096, 64),
    "attention backward 4096 d128": lambda: attention_backward_case(4, 4096, 128),
    "MLA decode 64x8192": lambda: mla_case(64, 8192),
    "convolution 64x56x56x256 3x3": lambda: convolution_case(64, 56, 256, 256),
    "fp8 block scales 4096x8192x8192": lambda: fp8_block_scaled_case(4096, 8192, 8192),
    "layer norm 16384x8192": lambda: layer_norm_case(16384, 8192),
    "softmax 16384x8192": lambda: softmax_case(16384, 8192),
    "top-8 16384x256": lambda: top_k_case(example("top_k"), 16384, 256, 8, [(4, 128), (8, 128)]),
    "top-50 1x128256": lambda: top_k_case(
        example("top_k", "top_k_of_long_rows"), 1, 128256, 50, [(4096, 256), (8192, 256)]
    ),
    "top-50 64x128256": lambda: top_k_case(
        example("top_k", "top_k_of_long_rows"), 64, 128256, 50, [(4096, 256), (8192, 256)]
    ),
}
