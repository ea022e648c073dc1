"""The time of one token of examples/llama at batch 1, on random weights, with 1024 tokens in the cache.

On a GPU, each version is captured in a CUDA graph, checked against PyTorch in float32, and timed in turn with
`torch.compile`. That compiles one layer and the head, with coordinate-descent tuning, as gpt-fast does. A time is the
median of 9 runs of 32 tokens. With `--target sim` it is the processor time of a token, after the one that compiles.
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "llama"))
from generate import Config, Model, on_gpu, pack, random_weights

MODELS = {
    "SmolLM2-135M": Config(hidden=576, layers=30, heads=9, kv_heads=3, head_dim=64, mlp=1536, vocab=49152),
    "Llama-3.2-1B": Config(
        hidden=2048, layers=16, heads=32, kv_heads=8, head_dim=64, mlp=8192, vocab=128256, theta=5e5
    ),
}
CACHED, CAPACITY, TOKENS, RUNS, FIRST_TOKEN = 1024, 1088, 32, 9, 7
MOST_ERROR = 0.05  # of the logits, relative to their norm


def layer_in_torch(x, pos, rope, keys, values, norm1, wqkv, wo, norm2, wup, wdown, eps):
    import torch
    import torch.nn.functional as F

    (kv_heads, capacity, d), at = keys.shape, pos.long()
    projected = F.linear(F.rms_norm(x, norm1.shape, norm1, eps), wqkv).view(-1, d)
    (cos, sin), (left, right) = rope[at][0], projected[:-kv_heads].float().chunk(2, -1)
    turned = torch.cat([left * cos - right * sin, right * cos + left * sin], -1).to(x.dtype)
    keys[:, at], values[:, at] = turned[-kv_heads:, None], projected[-kv_heads:, None]
    score = (turned[:-kv_heads].view(kv_heads, -1, d) @ keys.mT).float() / math.sqrt(d)
    weight = score.masked_fill(torch.arange(capacity, device=x.device) > at, -math.inf).softmax(-1)
    x = x + F.linear((weight.to(x.dtype) @ values).view(1, -1), wo)
    gate, up = F.linear(F.rms_norm(x, norm2.shape, norm2, eps), wup).chunk(2, -1)
    return x + F.linear(F.silu(gate) * up, wdown)


def head_in_torch(x, norm, unembed, eps):
    import torch.nn.functional as F

    logits = F.linear(F.rms_norm(x, norm.shape, norm, eps), unembed)[0].float()
    return logits, logits.argmax()


def step_in_torch(c, model, dtype, compiles=False):
    """Return a function that takes a step as `model` does, on its tensors or on copies in `dtype`, and gives logits."""
    import torch

    layer, head = (
        torch.compile(each, dynamic=False, options={"coordinate_descent_tuning": True}) if compiles else each
        for each in (layer_in_torch, head_in_torch)
    )
    # Tensors of their own, since a compiled function that changes a view may copy all that it is a view of.
    layers = [[each.to(dtype, copy=True) for each in tensors] for tensors in zip(*model.caches, *model.weights)]
    table, norm, unembed = (each.to(dtype) for each in (model.table, model.norm, model.unembed))

    def step():
        x = torch.nn.functional.embedding(model.token, table)
        for tensors in layers:
            x = layer(x, model.pos, model.rope, *tensors, c.eps)
        logits, token = head(x, norm, unembed, c.eps)
        model.token.copy_(token)
        model.pos.add_(1)
        return logits

    return step


def rewind(model):
    model.token[0], model.pos[0] = FIRST_TOKEN, CACHED


def drawn_in_torch(c, device):
    """Return random weights as `pack` would. NumPy takes a minute to draw a billion."""
    import torch

    rng, h, width = torch.Generator(device).manual_seed(0), c.hidden, c.heads * c.head_dim

    def drawn(*shape, mean=0.0, deviation=None):
        empty = torch.empty(shape, dtype=torch.bfloat16, device=device)
        return empty.normal_(mean, deviation or shape[-1] ** -0.5, generator=rng)

    table, (norm, norm1, norm2) = (
        drawn(c.vocab, h),
        (drawn(n, h, mean=1, deviation=0.1) for n in (1, c.layers, c.layers)),
    )
    shapes = (width + 2 * c.kv_heads * c.head_dim, h), (h, width), (2 * c.mlp, h), (h, c.mlp)
    wqkv, wo, wup, wdown = (drawn(c.layers, *shape) for shape in shapes)
    return table, norm[0], table, norm1, wqkv, wo, norm2, wup, wdown


def prepared(c, packed, target, place, **options):
    model, rng = Model(c, packed, CAPACITY, target, place, **options), np.random.default_rng(1)
    for cache in model.caches:
        cache[:, :, :CACHED] = place(rng.standard_normal((*cache.shape[:2], CACHED, c.head_dim), np.float32))
    rewind(model)
    return model


def captured(model, step, expected):
    """Return a function that gives the microseconds of a token, and the error of the captured step's logits."""
    import torch

    for _ in range(3):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()
    rewind(model)
    graph.replay()
    error = float(((model.logits if logits is None else logits) - expected).norm() / expected.norm())
    assert error < MOST_ERROR, f"the logits are wrong by {error:.3f} of their norm"

    def microseconds():
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        rewind(model)
        start.record()
        for _ in range(TOKENS):
            graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / TOKENS

    return microseconds, error


def race(name, c, with_peer):
    import torch

    packed = drawn_in_torch(c, "cuda")
    versions = {
        "launches in turn": {"pass_configs": {"gt.dependent_launch": False}},
        "dependent launch": {"pass_configs": {"gt.dependent_launch": True}},
        "one kernel": {"blocks": torch.cuda.get_device_properties().multi_processor_count},
    }
    models = {version: prepared(c, packed, "cuda", on_gpu, **options) for version, options in versions.items()}
    first = next(iter(models.values()))
    expected = step_in_torch(c, first, torch.float32)()
    rewind(first)
    steps = {version: captured(model, model.step, expected) for version, model in models.items()}
    if with_peer:
        steps["torch.compile"] = captured(first, step_in_torch(c, first, torch.bfloat16, compiles=True), expected)
    runs = [{version: timer() for version, (timer, _) in steps.items()} for _ in range(RUNS)]
    times = {version: statistics.median(run[version] for run in runs) for version in steps}
    moved_bytes = sum(each.nbytes for each in (*first.weights, *first.caches, first.unembed))
    for version, spent in times.items():
        ratio = f"{times['torch.compile'] / spent:.2f}" if with_peer else ""
        cells = name, version, f"{spent:.0f}", ratio, f"{moved_bytes / spent / 1e6:.2f}", f"{steps[version][1]:.4f}"
        print(f"| {' | '.join(cells)} |", flush=True)


def simulate(name, c, target):
    packed = pack(c, random_weights(c))
    for version, options in {"launches in turn": {"rows": 32}, "one kernel": {"blocks": 4}}.items():
        model = prepared(c, packed, target, np.asarray, **options)
        model.step()
        start = time.process_time()
        model.step()
        print(f"| {name} | {version} | {time.process_time() - start:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", action="append", choices=MODELS, help="by default both, or the small one on a CPU")
    parser.add_argument("--target", default="cuda", help='"cuda", or "sim" for the CPU')
    parser.add_argument("--no-peer", action="store_true", help="leave out torch.compile, which takes a minute")
    args = parser.parse_args()
    simulated = args.target.startswith("sim")
    columns = ["Seconds"] if simulated else ["µs", "Ratio to torch.compile", "TB/s", "Error of the logits"]
    print(f"| Shape | Version | {' | '.join(columns)} |\n" + "|---" * (2 + len(columns)) + "|")
    for name in args.model or list(MODELS)[: 1 if simulated else None]:
        simulate(name, MODELS[name], args.target) if simulated else race(name, MODELS[name], not args.no_peer)


if __name__ == "__main__":
    main()
