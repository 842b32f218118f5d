"""The zoo's models: a stack of blocks, each of which maps 8 features to 8 in its own odd way."""

import torch
from torch import nn
from torch.nn.utils import parametrizations

WIDTH = 8


class Block(nn.Module):
    """A residual branch. It is the unit that a case shards or recomputes."""

    def __init__(self, branch):
        super().__init__()
        self.branch = branch

    def forward(self, x):
        return x + self.branch(x).tanh()


def linear():
    return nn.Linear(WIDTH, WIDTH)


def as_image(layer):
    return nn.Sequential(nn.Unflatten(1, (2, 2, 2)), layer, nn.Flatten())


def channels_last():
    return as_image(nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last))


def transposed():
    layer = linear()
    layer.weight = nn.Parameter(layer.weight.detach().T)
    return layer


def tied():
    first, second = linear(), linear()
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


class Unused(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = linear(), linear()

    def forward(self, x):
        return self.used(x)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(16, WIDTH, sparse=True)

    def forward(self, x):
        return self.table(x.argmax(1))


class Recurrent(nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.cell = cls(2, 2, batch_first=True)

    def forward(self, x):
        return self.cell(x.unflatten(1, (4, 2)))[0].flatten(1)


class Complex(nn.Module):
    def __init__(self):
        super().__init__()
        dtype = torch.get_default_dtype().to_complex()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=dtype) / WIDTH)

    def forward(self, x):
        product = x.to(self.weight.dtype) @ self.weight
        return product.real + product.imag


class Annealed(nn.Module):
    """Its temperature is extra state: in the state_dict, but no tensor."""

    def __init__(self):
        super().__init__()
        self.layer, self.temperature = linear(), 2.0

    def forward(self, x):
        return self.layer(x) / self.temperature

    def get_extra_state(self):
        return {"temperature": self.temperature}

    def set_extra_state(self, state):
        self.temperature = state["temperature"]


# A model has its blocks in this order. Dropout comes before the lazy layer, whose first pass draws
# its weights and would shift the masks of any dropout behind it.
BLOCKS = {
    "linear": linear,
    "dropout": lambda: nn.Sequential(linear(), nn.Dropout(0.3)),
    "channels_last": channels_last,
    "transposed": transposed,
    "tied": tied,
    "frozen": lambda: linear().requires_grad_(False),
    "unused": Unused,
    "sparse": Sparse,
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "weight_norm": lambda: parametrizations.weight_norm(linear()),
    "spectral_norm": lambda: parametrizations.spectral_norm(linear()),
    "batch_norm": lambda: as_image(nn.BatchNorm2d(2)),
    "layer_norm": lambda: nn.LayerNorm(WIDTH),
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "complex": Complex,
    "extra_state": Annealed,
}
UPDATE_BUFFERS = {"batch_norm", "spectral_norm"}
DEPEND_ON_THE_BATCH = {"dropout", *UPDATE_BUFFERS}
"""With these, another split of a step into batches is other maths."""


def build_model(blocks, dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        stack = [Block(BLOCKS[name]()) for name in blocks]
        return nn.Sequential(linear(), *stack, nn.Linear(WIDTH, 1), nn.Tanh())
    finally:
        torch.set_default_dtype(before)


def anneal(model):
    """Both loops call this after each step."""
    for module in model.modules():
        if isinstance(module, Annealed):
            module.temperature *= 0.9
