"""Generates text with a Llama-style model, a token at a time: `python generate.py "The capital of France is"`.

That needs `pip install huggingface_hub safetensors tokenizers`, and on a GPU PyTorch, for its memory and CUDA graphs.
Without a prompt, it compares a small random model with NumPy.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from decode_step import embed, layer
from ml_dtypes import bfloat16
from next_token import head
from one_kernel import whole_step

import glasstile as gt

PACKED = (  # the weights of a layer, by Hugging Face's names; those of one entry are stacked
    ["input_layernorm"],
    ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    ["self_attn.o_proj"],
    ["post_attention_layernorm"],
    ["mlp.gate_proj", "mlp.up_proj"],
    ["mlp.down_proj"],
)


class Config(NamedTuple):
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    theta: float = 1e5
    eps: float = 1e-5


def on_gpu(array):
    import torch

    is_bfloat16 = array.dtype == bfloat16
    tensor = torch.tensor(array.view(np.int16) if is_bfloat16 else array, device="cuda")
    return tensor.view(torch.bfloat16) if is_bfloat16 else tensor


def pack(c, weights, place=np.asarray):
    """Return the table of tokens, the last norm and matrix, and each entry of `PACKED` for all layers."""

    def joined(prefix, *names):
        return np.concatenate([weights[f"{prefix}{name}.weight"] for name in names]).astype(bfloat16)

    table, norm = place(joined("model.", "embed_tokens")), place(joined("model.", "norm"))
    layers = [f"model.layers.{n}." for n in range(c.layers)]
    stacks = [place(np.stack([joined(layer, *names) for layer in layers])) for names in PACKED]
    return table, norm, place(joined("", "lm_head")) if "lm_head.weight" in weights else table, *stacks


def programs(c, capacity, rows=None, blocks=None):
    if blocks:
        return [whole_step(c, capacity, blocks)]
    return [embed(c, capacity), layer(c, capacity, rows), head(c, rows)]


class Model:
    """`place` puts a NumPy array where the kernels will use it, as for `pack`. The cache holds `capacity` tokens.

    With `blocks`, a step is one launch of that many, which should be the number of multiprocessors.
    """

    def __init__(self, c, packed, capacity, target="auto", place=np.asarray, rows=None, blocks=None, **options):
        self.table, self.norm, self.unembed, *self.weights = packed
        self.caches = [place(np.zeros((c.layers, c.kv_heads, capacity, c.head_dim), bfloat16)) for _ in "kv"]
        angle = np.outer(np.arange(capacity), c.theta ** (np.arange(0, c.head_dim, 2) / -c.head_dim))
        self.rope = place(np.stack([np.cos(angle), np.sin(angle)], 1).astype(np.float32))
        self.token, self.pos = (place(np.zeros(1, np.int32)) for _ in range(2))
        self.x, self.logits = (place(np.full(count, np.nan, np.float32)) for count in (c.hidden, c.vocab))
        self.turn = place(np.full((2, c.head_dim // 2), np.nan, np.float32))
        self.kernels = [gt.compile(each, target=target, **options) for each in programs(c, capacity, rows, blocks)]

    def step(self, chooses=True):
        """Take `token` into the caches at `pos`, and, if it `chooses`, replace it by the likeliest next one."""
        last = self.norm, self.unembed, self.logits, self.token, self.pos
        if len(self.kernels) == 1:
            return self.kernels[0](self.table, self.x, self.rope, *self.caches, *self.weights, *last)
        lookup, decode, choose = self.kernels
        lookup(self.token, self.pos, self.table, self.rope, self.x, self.turn)
        for tensors in zip(*self.caches, *self.weights):
            decode(self.x, self.pos, self.turn, *tensors)
        return choose(self.x, *last) if chooses else None

    def generate(self, prompt, count):
        """Yield `count` tokens that follow those of `prompt`."""
        for pos, token in enumerate(prompt):
            self.pos[0], self.token[0] = pos, token
            if pos < len(prompt) - 1:
                self.step(chooses=False)
        step = self.step
        if not isinstance(self.x, np.ndarray):
            import torch

            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.step()
            step = graph.replay
        for _ in range(count):
            step()
            yield int(self.token[0])


def load(name):
    """Return the configuration, the weights, the tokenizer and the token that ends a text, from a folder or the hub."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    def path(file):
        return str(Path(name) / file) if Path(name).is_dir() else hf_hub_download(name, file)

    given = json.loads(Path(path("config.json")).read_bytes())
    if given["model_type"] != "llama" or any(map(given.get, ("rope_scaling", "attention_bias", "mlp_bias"))):
        raise SystemExit(f"{name} is not a Llama with plain rotary positions and no biases")
    hidden, heads = given["hidden_size"], given["num_attention_heads"]
    sizes = hidden, given["num_hidden_layers"], heads, given["num_key_value_heads"]
    sizes += given.get("head_dim", hidden // heads), given["intermediate_size"], given["vocab_size"]
    c = Config(*sizes, given["rope_theta"], given["rms_norm_eps"])
    tokenizer = Tokenizer.from_file(path("tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # a step since tokenizers 1.0
    return c, load_file(path("model.safetensors")), tokenizer, given["eos_token_id"]


def random_weights(c):
    h, q, kv, rng = c.hidden, c.heads * c.head_dim, c.kv_heads * c.head_dim, np.random.default_rng(0)
    sizes = (h,), (q, h), (kv, h), (kv, h), (h, q), (h,), (c.mlp, h), (c.mlp, h), (h, c.mlp)
    names = [name for names in PACKED for name in names]
    shapes = {f"model.layers.{n}.{name}": size for n in range(c.layers) for name, size in zip(names, sizes)}
    shapes |= {"model.embed_tokens": (c.vocab, h), "model.norm": (h,)}
    drawn = ((name, rng.standard_normal(shape, np.float32)) for name, shape in shapes.items())
    scaled = ((name, 1 + w / 10 if w.ndim == 1 else w / w.shape[1] ** 0.5) for name, w in drawn)
    return {f"{name}.weight": w.astype(bfloat16) for name, w in scaled}


def reference(c, weights, tokens):
    """Return the logits after the last of `tokens`, and each layer's keys and values, computed all at once."""
    w = {name.removeprefix("model.").removesuffix(".weight"): each.astype(float) for name, each in weights.items()}
    count, x, caches = len(tokens), w["embed_tokens"][tokens], []
    turn = np.exp(1j * np.outer(np.arange(count), c.theta ** (-np.arange(0, c.head_dim, 2) / c.head_dim)))

    def normed(x, gain):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + c.eps) * gain

    def rotated(x):
        z = (x[..., : c.head_dim // 2] + 1j * x[..., c.head_dim // 2 :]) * turn
        return np.concatenate([z.real, z.imag], -1)

    for n in range(c.layers):
        norm1, *wqkv, wo, norm2, wgate, wup, wdown = (w[f"layers.{n}.{name}"] for names in PACKED for name in names)
        q, k, v = ((normed(x, norm1) @ each.T).reshape(count, -1, c.head_dim).swapaxes(0, 1) for each in wqkv)
        caches.append((rotated(k), v))
        k, v = (each.repeat(c.heads // c.kv_heads, 0) for each in caches[-1])
        weight = np.exp(rotated(q) @ k.swapaxes(1, 2) / c.head_dim**0.5) * np.tri(count)
        x = x + (weight / weight.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1) @ wo.T
        gate, up = (normed(x, norm2) @ each.T for each in (wgate, wup))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ wdown.T
    return normed(x[-1], w["norm"]) @ w["embed_tokens"].T, caches


def check(target, versions=({},), cached=127):
    """`versions` holds options of `Model`. Each must match NumPy, and all must choose the same tokens."""
    c = Config(hidden=40, layers=2, heads=2, kv_heads=1, head_dim=32, mlp=24, vocab=101)
    weights, prompt = random_weights(c), np.random.default_rng(1).integers(0, c.vocab, cached + 1).tolist()
    texts = []
    for options in versions:
        model, tokens = Model(c, pack(c, weights), 192, target, **options), list(prompt)
        for n, known in enumerate(reference(c, weights, tokens[:-1])[1]):
            model.caches[0][n, :, :cached], model.caches[1][n, :, :cached] = known
        model.token[0], model.pos[0] = tokens[-1], cached
        for _ in range(2):  # the second is the first token of another part of the cache
            model.step()
            np.testing.assert_allclose(model.logits, reference(c, weights, tokens)[0], atol=0.03)
            assert (model.token[0], model.pos[0]) == (model.logits.argmax(), len(tokens))
            tokens.append(int(model.token[0]))
        texts.append(tokens)
    assert all(each == texts[0] for each in texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most to generate")
    parser.add_argument("--target", default="cuda", help='"cuda", or "sim" for the CPU')
    parser.add_argument("--blocks", type=int, help="make a step one kernel of this many, at most one a multiprocessor")
    args = parser.parse_args()
    if not args.prompt:
        check("auto", [{}, {"blocks": 3}])
        return print("the results match the reference")
    c, weights, tokenizer, end = load(args.model)
    prompt, pending = tokenizer.encode(args.prompt).ids, []
    capacity = -(-(len(prompt) + args.tokens) // 64) * 64
    if args.target.startswith("sim"):
        model = Model(c, pack(c, weights), capacity, args.target, rows=32, blocks=args.blocks)
    else:
        model = Model(c, pack(c, weights, on_gpu), capacity, args.target, on_gpu, blocks=args.blocks)
    print(args.prompt, end="", flush=True)
    for token in model.generate(prompt, args.tokens):
        if token in np.ravel(end):
            break
        pending.append(token)
        if not (text := tokenizer.decode(pending)).endswith("\N{REPLACEMENT CHARACTER}"):  # else half a character
            print(text, end="", flush=True)
            pending.clear()
    print()


if __name__ == "__main__":
    main()
