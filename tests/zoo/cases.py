"""Draws a job from the zoo. A case is a function of its seed alone."""

import random

import attrs

from zoo.models import BLOCKS, UPDATE_BUFFERS
from zoo.optimizers import OPTIMIZERS, PARTIAL, REFUSE_SHARDS, SCHEDULERS, SCHEDULERS_IN_CODE

OBSERVERS = {
    "debug": {"gradients_every": 2},
    "progress": {},
    "telemetry": {"otlp": False},
    "tensorboard": {"gradients_every": 2, "weights_every": 3},
    "throughput": {},
}
STEERING = {
    "ema": {"decay": 0.8},
    # No validation improves by this much, so these two act at steps that rounding cannot move.
    "plateau": {"patience": 1, "min_delta": 100},
    "early-stop": {"patience": 3, "min_delta": 100},
}
STOP_EVENTS = ["on_step_start", "on_batch_end", "on_gradients", "on_step_end", "on_eval_batch_end"]


@attrs.frozen(kw_only=True)
class Case:
    """One job: its maths, its layout, the extras that must not matter, and where it is stopped."""

    seed: int
    blocks: tuple[str, ...]
    dtype: str
    precision: str
    outside_parameter: bool
    """Whether the loss has a parameter that is in the optimizer but not in the model."""
    weighted: bool
    """Whether the loss is a `Mean` over unequal weights, or a bare tensor."""
    optimizer: str
    options: dict
    scheduler: str | None
    in_config: bool
    """Whether the config describes the optimizer and scheduler, or the task builds them."""
    clip_norm: float | None
    data: str
    samples: int
    batch_size: int
    accumulate: int
    steps: int
    steering: tuple[str, ...]

    micro_batch_size: int | None
    ranks: int
    strategy: str

    observers: tuple[str, ...]
    recompute: bool
    workers: int
    eval_every: int
    save_every: int
    background: bool

    stop_by: str
    stop_event: str
    stop_step: int

    def __str__(self):
        shown = {name: value for name, value in attrs.asdict(self).items() if value}
        return " ".join(f"{name}={value}" for name, value in shown.items()).replace("'", "")


def draw_case(seed):
    generator = random.Random(seed)
    # These are drawn once. Drawn again with the rest, those with many rules would become rare.
    optimizer = generator.choice(sorted(OPTIMIZERS))
    ranks = 1 if optimizer == "LBFGS" else generator.choices([1, 2, 3], [85, 13, 2])[0]
    can_shard = ranks > 1 and optimizer not in REFUSE_SHARDS
    strategy = generator.choice(["ddp", "fsdp"]) if can_shard else "ddp"
    while not is_possible(case := _draw(generator, seed, optimizer, ranks, strategy)):
        pass
    return case


def _draw(generator, seed, optimizer, ranks, strategy):
    pick, between = generator.choice, generator.randint

    def chance(probability):
        return generator.random() < probability

    blocks, steps = generator.sample(sorted(BLOCKS), between(1, 3)), between(4, 8)
    data = pick(["dataset", "dataset", "stream", "stateful stream", "loader"])
    return Case(
        seed=seed,
        blocks=tuple(name for name in BLOCKS if name in blocks),
        dtype=pick(["float32", "float32", "float32", "float64", "bfloat16"]),
        precision="bf16" if chance(0.15) else "fp32",
        outside_parameter=chance(0.1),
        weighted=chance(0.5),
        optimizer=optimizer,
        options=pick(OPTIMIZERS[optimizer]),
        scheduler=pick([None, *SCHEDULERS, *SCHEDULERS_IN_CODE]),
        in_config=chance(0.7),
        clip_norm=pick([None, 0.5, 5.0]),
        data=data,
        samples=between(7, 16),
        batch_size=between(3, 7),
        accumulate=between(1, 3) if data == "loader" else 1,
        steps=steps,
        steering=tuple(name for name in STEERING if chance(0.2)),
        micro_batch_size=None if data == "loader" else pick([None, 1, 2, 3]),
        ranks=ranks,
        strategy=strategy,
        observers=tuple(name for name in OBSERVERS if chance(0.25)),
        recompute=chance(0.25),
        workers=2 if data == "dataset" and chance(0.04) else 0,
        eval_every=between(1, 3),
        save_every=between(1, 4),
        background=chance(0.5),
        stop_by=pick(["pause", "pause", "exception"]) if ranks == 1 else "pause",
        stop_event=pick(STOP_EVENTS),
        stop_step=between(1, steps - 1),
    )


def is_possible(case):
    """Leaves out what plain PyTorch refuses, and the few jobs that have no one right result."""
    blocks, optimizer, sharded = set(case.blocks), case.optimizer, case.strategy == "fsdp"
    strided = blocks & {"channels_last", "transposed"}
    sparse_optimizers = ("Adagrad", "SGD", "SparseAdam")
    refused = [
        case.precision == "bf16" and case.dtype != "float32",
        case.precision == "bf16" and "lstm" in blocks,  # oneDNN has it for some CPUs only
        "sparse" in blocks and (optimizer not in sparse_optimizers or case.clip_norm or sharded),
        "sparse" not in blocks and optimizer == "SparseAdam",
        "complex" in blocks and (optimizer in ("Adafactor", "Muon") or sharded),
        "complex" in blocks and case.dtype == "bfloat16",
        "lazy" in blocks and (optimizer in ("Adagrad", "Muon") or case.ranks > 1),
        strided and (optimizer == "LBFGS" or sharded),
        # A config has one optimizer, over the model's parameters, and holds no code.
        case.in_config and (optimizer in PARTIAL or case.outside_parameter),
        case.in_config and case.scheduler in SCHEDULERS_IN_CODE,
    ]
    ambiguous = [
        optimizer == "LBFGS" and blocks & UPDATE_BUFFERS,  # should the closure update them?
        sharded and "unused" in blocks,  # their gradient is zero there, and None elsewhere
    ]
    return not any(refused + ambiguous)
