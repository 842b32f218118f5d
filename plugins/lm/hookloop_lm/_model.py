"""A decoder-only transformer, with learned positions, norms first and tied embeddings.

Each module's `reset_parameters` sets its own parameters and no child's. So a model built on the
meta device comes out right in whatever order its modules are reset.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_STD = 0.02


class Linear(nn.Linear):
    """A linear layer whose weights start from a normal distribution, and its bias from zero."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float = _STD) -> None:
        self.std = std
        super().__init__(inputs, outputs, bias)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class Embedding(nn.Embedding):
    """An embedding whose weights start from a normal distribution as narrow as GPT-2's."""

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=_STD)


class Block(nn.Module):
    """Causal self-attention and an MLP, each behind a layer norm and added to the residual."""

    def __init__(self, *, layers: int, heads: int, width: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.heads = heads
        # 2 * layers branches add to the residual stream, whose variance should not grow with them.
        branch_std = _STD / math.sqrt(2 * layers)
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.attention_in = Linear(width, 3 * width, bias=bias)
        self.attention_out = Linear(width, width, bias=bias, std=branch_std)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.mlp_in = Linear(width, 4 * width, bias=bias)
        self.mlp_out = Linear(4 * width, width, bias=bias, std=branch_std)
        self.dropout = nn.Dropout(dropout)

    def forward(self, stream: Tensor) -> Tensor:
        stream = stream + self.dropout(self._attend(self.attention_norm(stream)))
        hidden = functional.gelu(self.mlp_in(self.mlp_norm(stream)))
        output: Tensor = stream + self.dropout(self.mlp_out(hidden))
        return output

    def _attend(self, stream: Tensor) -> Tensor:
        packed = self.attention_in(stream).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in packed.unbind(2))
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout.p if self.training else 0.0, is_causal=True
        )
        output: Tensor = self.attention_out(mixed.transpose(1, 2).flatten(2))
        return output


class GPT(nn.Module):
    """Maps (batch, length) token ids to the (batch, length, vocab_size) logits of the next ones."""

    def __init__(
        self,
        *,
        vocab_size: int,
        context: int,
        layers: int,
        heads: int,
        width: int,
        dropout: float = 0.0,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.embedding = Embedding(vocab_size, width)
        self.positions = Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(layers=layers, heads=heads, width=width, dropout=dropout, bias=bias)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width, bias=bias)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        stream = self.dropout(self.embedding(tokens) + self.positions(places))
        for block in self.blocks:
            stream = block(stream)
        # The output layer uses the embedding's weight directly. A second parameter that shared it
        # would be untied by `to_empty`.
        return functional.linear(self.norm(stream), self.embedding.weight)
