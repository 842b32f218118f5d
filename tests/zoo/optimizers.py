"""Every optimizer and scheduler of torch, with options that give each its whole state."""

import torch
from torch.optim import lr_scheduler, swa_utils

RATE = 0.02

OPTIMIZERS = {
    name: [{}]
    for name, cls in sorted(vars(torch.optim).items())
    if isinstance(cls, type) and torch.optim.Optimizer in cls.__mro__[1:]
} | {
    "Adam": [{}, {"amsgrad": True}, {"foreach": True}],
    "AdamW": [{}, {"weight_decay": 0.1}],
    "ASGD": [{"t0": 2}],
    "LBFGS": [{"max_iter": 3}, {"max_iter": 2, "history_size": 2}],
    "RMSprop": [{}, {"momentum": 0.9, "centered": True}],
    "SGD": [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}],
}
"""For each class, the sets of options from which a case draws one."""

PARTIAL = {
    "Muon": lambda name, parameter: parameter.ndim == 2,
    "SparseAdam": lambda name, parameter: name.endswith("table.weight"),
}
"""These take only some parameters. AdamW gets the rest."""

REFUSE_SHARDS = {"Adafactor", "Muon", "Rprop", "SparseAdam"}
"""torch's own code for these raises on the parameters of FSDP."""

SCHEDULERS = {
    "ConstantLR": {"factor": 0.5, "total_iters": 3},
    "CosineAnnealingLR": {"T_max": 8},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_lr": RATE / 4, "max_lr": RATE, "step_size_up": 2},
    "ExponentialLR": {"gamma": 0.8},
    "LinearLR": {"total_iters": 4},
    "MultiStepLR": {"milestones": [2, 4], "gamma": 0.5},
    "OneCycleLR": {"max_lr": RATE, "total_steps": 9},
    "PolynomialLR": {"total_iters": 9, "power": 2.0},
    "StepLR": {"step_size": 2, "gamma": 0.5},
}
"""Those that a config can describe. ReduceLROnPlateau's part is played by the plateau plugin."""


def _pair(optimizer):
    return [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.8)]


SCHEDULERS_IN_CODE = {
    "ChainedScheduler": lambda o: lr_scheduler.ChainedScheduler(_pair(o)),
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda step: 0.9),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(o, _pair(o), [3]),
    "SWALR": lambda o: swa_utils.SWALR(o, RATE / 4, anneal_epochs=4),
}


def build_optimizers(name, options, parameters):
    trained = {key: parameter for key, parameter in parameters.items() if parameter.requires_grad}
    takes = PARTIAL.get(name, lambda key, parameter: True)
    taken = [parameter for key, parameter in trained.items() if takes(key, parameter)]
    rest = [parameter for key, parameter in trained.items() if not takes(key, parameter)]
    first = getattr(torch.optim, name)(taken, lr=RATE, **options)
    return [first, torch.optim.AdamW(rest, lr=RATE)] if rest else [first]


def scheduler_options(name, optimizer_name):
    has_momentum = optimizer_name in ("Adam", "AdamW", "Adamax", "RMSprop", "SGD")
    cycles = name in ("CyclicLR", "OneCycleLR")
    return SCHEDULERS[name] | ({"cycle_momentum": has_momentum} if cycles else {})


def build_scheduler(name, optimizer):
    if name in SCHEDULERS:
        options = scheduler_options(name, type(optimizer).__name__)
        return getattr(lr_scheduler, name)(optimizer, **options)
    return name and SCHEDULERS_IN_CODE[name](optimizer)
