"""A small GPT over bytes, with weights, activations and gradients in the model's dtype.

Matrix products alone run in fp32. Many processors are 50 times slower at them in 16 bits, and a
GPU sums them in fp32 as well.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

VOCABULARY = 256


@dataclass(frozen=True)
class Config:
    context: int = 64
    width: int = 128
    layers: int = 4
    heads: int = 4


class UpcastLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x.float(), self.weight.float()).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.qkv = UpcastLinear(config.width, 3 * config.width)
        self.out = UpcastLinear(config.width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).float().unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2).to(x.dtype))
        return output


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width)
        self.attention = Attention(config)
        self.mlp_norm = nn.LayerNorm(config.width)
        self.mlp = nn.Sequential(
            UpcastLinear(config.width, 4 * config.width),
            nn.GELU(),
            UpcastLinear(4 * config.width, config.width),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        output: Tensor = x + self.mlp(self.mlp_norm(x))
        return output


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(VOCABULARY, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.Sequential(*(Block(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)
        self.head = UpcastLinear(config.width, VOCABULARY)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.04)

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def forward(self, tokens: Tensor) -> Tensor:
        """Map (batch, time) tokens to the fp32 logits of each next token."""
        positions = torch.arange(tokens.size(1), device=tokens.device)
        x = self.blocks(self.tokens(tokens) + self.positions(positions))
        logits: Tensor = self.head(self.norm(x))
        return logits.float()

    def loss(self, tokens: Tensor) -> Tensor:
        """The mean cross-entropy of each token given those before it."""
        logits = self(tokens[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    @torch.no_grad()
    def generate(self, prompt: Tensor, count: int, temperature: float = 0.7) -> Tensor:
        """Return the prompt followed by `count` sampled tokens."""
        tokens = prompt
        for _ in range(count):
            logits = self(tokens[None, -self.config.context :])[0, -1]
            tokens = torch.cat([tokens, torch.multinomial((logits / temperature).softmax(0), 1)])
        return tokens
