"""A transformer block trains under `torch.compile` with our attention and layer norm, beside one with PyTorch's.

python examples/train_transformer.py
"""

import copy

import torch
import torch.nn.functional as F
from attention_backward import attention_backward
from attention_forward import attention_forward
from layer_norm import layer_norm, layer_norm_backward
from torch import nn

import glasstile as gt

# Each function is given a call's tensors, by name, and returns the kernel for their shapes.
attention_op = gt.torch_op(
    lambda Q, K, V: attention_forward(*Q.shape, causal=True),
    out_idx=[3, 4],
    backward=lambda Q: gt.compile(attention_backward(*Q.shape, causal=True), out_idx=[6, 7, 8, 9, 10]),
)
norm_op = gt.torch_op(
    lambda X, W, B: layer_norm(*X.shape, band=8, threads=128),
    out_idx=[3, 4, 5],
    backward=lambda X: layer_norm_backward(*X.shape, band=8, workers=min(len(X) // 8, 32), threads=128),
)
OURS = (lambda q, k, v: attention_op(q, k, v)[0], lambda x, w, b: norm_op(x.flatten(0, 1), w, b)[2].view_as(x))
PYTORCHS = (
    lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    lambda x, w, b: F.layer_norm(x, w.shape, w, b),
)
HEAD_WIDTH, TOKENS = 64, 32
LOSS_SCALE = 256  # keeps small gradients within the range of float16


class Block(nn.Module):
    """Predicts each next token. The weights are float32, and attention and the norms work in float16."""

    def __init__(self, length, width):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(TOKENS, width), nn.Parameter(torch.randn(length, width))
        self.gains, self.biases = nn.Parameter(torch.ones(2, width)), nn.Parameter(torch.zeros(2, width))
        self.qkv, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.readout = nn.Linear(width, TOKENS)

    def forward(self, text, attention, norm):
        def normalized(x, which):
            return norm(x.half(), self.gains[which].half(), self.biases[which].half()).float()

        x = self.tokens(text[:, :-1]) + self.positions
        q, k, v = self.qkv(normalized(x, 0)).half().unflatten(-1, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(attention(q, k, v).transpose(1, 2).flatten(2).float())
        x = x + self.mlp(normalized(x, 1))
        return F.cross_entropy(self.readout(x).flatten(0, 1), text[:, 1:].flatten())


def train(block, forward, text, layers, steps):
    """The loss at each step, and each weight's gradient at the first."""
    optimizer, losses, first = torch.optim.Adam(block.parameters(), lr=1e-3), [], {}
    for _ in range(steps):
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss = forward(text, *layers)
        (loss * LOSS_SCALE).backward()
        first = first or {name: each.grad / LOSS_SCALE for name, each in block.named_parameters()}
        optimizer.step()
        losses.append(loss.item())
    return losses, first


def train_both(device, batch, length, width, steps, **compile_options):
    """What `train` gives with our kernels, compiled, and with PyTorch's, from the same start."""
    torch.manual_seed(0)
    ours, text = Block(length, width).to(device), torch.randint(TOKENS, (batch, length + 1), device=device)
    theirs, compiled = copy.deepcopy(ours), torch.compile(ours, fullgraph=True, **compile_options)
    return train(ours, compiled, text, OURS, steps), train(theirs, theirs, text, PYTORCHS, steps)


if __name__ == "__main__":
    sizes = ("cuda", 8, 512, 256, 20) if torch.cuda.is_available() else ("cpu", 1, 32, 64, 5)
    (losses, _), (expected, _) = train_both(*sizes)
    for step, pair in enumerate(zip(losses, expected)):
        print("step {:2}: loss {:.4f} with our kernels, {:.4f} with PyTorch's".format(step, *pair))
