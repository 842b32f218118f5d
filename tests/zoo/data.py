"""The same samples as each of the three kinds of data."""

import random

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from zoo.models import WIDTH


class Samples(Dataset):
    """The samples with the given ids. Training samples get noise from the global generators."""

    def __init__(self, ids, dtype, noise):
        self.ids, self.dtype, self.noise = ids, dtype, noise

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        number = self.ids[index]
        x = torch.randn(WIDTH, generator=torch.Generator().manual_seed(number))
        x += self.noise * (torch.rand(WIDTH) - random.random())
        # The model's output stays within 1 of zero, so no error is small enough to be all rounding.
        target = 2.0 if number % 4 else -2.0
        return {"id": number, "x": x.to(self.dtype), "y": target, "weight": 1 + number % 3}


class Stream(IterableDataset):
    """It has no state, so it resumes by replay. Each epoch has another order."""

    def __init__(self, samples):
        self.samples, self.epoch = samples, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return random.Random(self.epoch).sample(range(len(self.samples)), len(self.samples))

    def __iter__(self):
        return (self.samples[index] for index in self.order())


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        for index in self.order()[self.position :]:
            self.position += 1
            yield self.samples[index]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


SELF_SHARDING = {
    "stream": Stream,
    "stateful stream": StatefulStream,
    "loader": lambda samples: DataLoader(samples, batch_size=2, shuffle=samples.noise > 0),
}


def build_data(kind, size, dtype, *, noise, rank, ranks):
    if kind == "dataset":
        return Samples(range(size), dtype, noise)
    # The last rank gets more than its share, so the others run dry first.
    mine = [number for number in range(size) if min(number % (ranks + 1), ranks - 1) == rank]
    return SELF_SHARDING[kind](Samples(mine, dtype, noise))
