"""GPT-2 from torch.nn's layers, for timing whole iterations."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import halfstep

from .workloads import GptSize

HEAD_WIDTH = 64


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = max(1, width // HEAD_WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output


class Gpt(nn.Module):
    def __init__(self, size: GptSize) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.positions = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean cross-entropy of each token given those before it."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        x = self.tokens(inputs) + self.positions(torch.arange(inputs.size(1), device=inputs.device))
        logits = F.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


@torch.no_grad()
def make_gpt(size: GptSize, dtype: torch.dtype, device: str) -> Gpt:
    """The same initial values in any dtype. No float32 copy adds to the peak memory."""
    with torch.device("meta"):
        model = Gpt(size).to(dtype)
    for name, parameter in model.to_empty(device=device).named_parameters():
        if parameter.dim() == 2:
            halfstep.nn.normal_(parameter, 0.02, name=name)
        else:
            parameter.fill_(0.0 if name.endswith("bias") else 1.0)
    return model
