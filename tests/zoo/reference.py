"""A plain PyTorch loop that checks a recorded run, step by step.

Two loops that are left to themselves drift apart, because optimizers such as Adam and Rprop magnify
rounding without limit, and no tolerance on the final weights would be both safe and tight. So this
loop checks the two halves of each step apart:

1. At the run's own weights, its gradient must be the run's, within the rounding of one step.
2. Given the run's own gradient, its optimizer and scheduler must give the run's next weights, bit
   for bit. Only shards may differ by rounding, since kernels treat a tensor's tail differently.
"""

import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm

from zoo import optimizers
from zoo.jobs import Objective, whole
from zoo.models import DEPEND_ON_THE_BATCH, anneal, build_model

LAYERS = 6
"""The most layers with weights that a gradient passes through."""


class BrokenPromiseError(AssertionError):
    """Its arguments are the symptom, which many cases may share, and this case's details."""


def require(condition, symptom, details):
    if not condition:
        raise BrokenPromiseError(symptom, details)


def unequal(first, second):
    """The names under which two mappings differ in any bit, or in dtype."""

    def same(a, b):
        both_tensors = isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)
        return a.dtype == b.dtype and torch.equal(a, b) if both_tensors else a == b

    return [name for name in first | second if not same(first.get(name), second.get(name))]


def norm(tensors):
    return get_total_norm([t.to_dense().to(torch.complex128) for t in tensors]).item()


class PlainLoop:
    """Owns a second model, with optimizers and schedulers, which follows the recorded run."""

    def __init__(self, case, record):
        self.case, self.objective = case, Objective(case)
        self.model = build_model(case.blocks, self.objective.dtype)
        self.model(record.steps[0].batches[0][0]["x"])  # gives lazy layers their shapes
        self.parameters = self.objective.parameters(self.model)
        self.load(record.first_buffers | record.steps[0].before)
        options = case.options | ({"fused": True} if record.steps[0].fused else {})
        self.optimizers = optimizers.build_optimizers(case.optimizer, options, self.parameters)
        self.schedulers = [optimizers.build_scheduler(case.scheduler, o) for o in self.optimizers]
        self.epsilon = torch.finfo(
            torch.bfloat16 if case.precision == "bf16" else self.objective.dtype
        ).eps

    def tensors(self):
        return self.parameters | dict(self.model.named_buffers())

    @torch.no_grad()
    def load(self, values):
        tensors = self.tensors()
        for name, value in values.items():
            tensors[name].copy_(value)

    def follow(self, number, steps):
        """Takes the step of this number. `steps` has each rank's record of it."""
        step, where = steps[0], f"step {number}"
        require(step.evaluations, "a step made no update", where)
        evaluations = iter(step.evaluations)

        def closure():
            loss, gradients = next(evaluations)
            self.check_gradients(steps, loss, gradients, where)
            for name, gradient in gradients.items():
                if gradient.is_sparse:
                    self.parameters[name].grad = gradient.clone()
                else:
                    self.parameters[name].grad.copy_(gradient)
            return loss

        needs_closure = self.case.optimizer == "LBFGS"
        if not needs_closure:
            closure()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            (group,) = optimizer.param_groups
            scheduled = group["lr"]
            group["lr"] = scheduled * step.lr_scale
            optimizer.step(closure if needs_closure else None)
            group["lr"] = scheduled
            if scheduler:
                scheduler.step()
        anneal(self.model)
        self.check_weights(step, where)
        self.load(step.after)

    def backward(self, batch, seed, total_weight):
        """Adds a batch's share of the step's gradient, and returns its share of the loss."""
        torch.default_generator.manual_seed(seed)
        with torch.autocast("cpu", torch.bfloat16, enabled=self.case.precision == "bf16"):
            loss, weight = self.objective(self.model, batch)
        share = loss * (weight.item() / total_weight)
        share.backward()
        return share.item()

    def gradients(self):
        return {name: p.grad for name, p in self.parameters.items() if p.grad is not None}

    def compute_gradients(self, steps, *, split):
        """Returns the step's loss. It takes one pass, or with `split` one for each batch."""
        batches = [batch for step in steps for batch, _ in step.batches]
        joined = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
        weight = joined["weight"].sum().item() if self.case.weighted else len(joined["id"])
        for optimizer in self.optimizers:
            optimizer.zero_grad()
        if not split:
            return self.backward(joined, 0, weight)
        loss, buffers = 0.0, whole(dict(self.model.named_buffers()))
        # The buffers that remain are those of the first rank that had data.
        for step in reversed([step for step in steps if step.batches]):
            self.load(buffers)
            loss += sum(self.backward(batch, seed, weight) for batch, seed in step.batches)
        return loss

    def check_gradients(self, steps, *arguments):
        """Where terms nearly cancel, a plain loop's own gradient depends on how it cuts the step by
        more than the bound. The run is then held to the loop that cuts it in the same way."""
        if DEPEND_ON_THE_BATCH & set(self.case.blocks):
            self.compare_gradients(steps, *arguments, split=True)
            return
        try:
            self.compare_gradients(steps, *arguments, split=False)
        except BrokenPromiseError:
            self.compare_gradients(steps, *arguments, split=True)

    def compare_gradients(self, steps, found_loss, found, where, *, split):
        loss, expected = self.compute_gradients(steps, split=split), self.gradients()
        odd = sorted(expected.keys() ^ found.keys())
        require(not odd, "the plain loop has gradients for other parameters", f"{where}: {odd}")

        # Each layer rounds once on the way forward and once on the way back, and each batch once
        # as it is added. A rounding is half an epsilon, and both loops make them.
        tolerance = self.epsilon * (2 * LAYERS + sum(len(step.batches) for step in steps))
        # Ranks may exchange the loss that they report in 32 bits, as not every device has 64.
        exchange = (len(steps) - 1) * 4 * torch.finfo(torch.float32).eps
        is_close = abs(found_loss - loss) <= (tolerance + exchange) * loss
        require(is_close, "the loss is not the plain one", f"{where}: {found_loss} against {loss}")
        size = norm(expected.values())
        if self.case.clip_norm:
            clip_grad_norm_(self.parameters.values(), self.case.clip_norm)
        # Rounding is relative to the samples' own gradients, which may cancel in their mean.
        scale = max(size, 1.0) * norm(expected.values()) / (size or 1.0)
        error = norm(found[name].to_dense() - expected[name].to_dense() for name in expected)
        details = f"{where}: off by {error / (scale or 1.0):.2g}, and {tolerance:.2g} is rounding"
        require(error <= tolerance * scale, "the gradient is not the plain one", details)

    def check_weights(self, step, where):
        expected = whole(self.tensors())
        wrong = unequal(expected, step.after)
        buffers = [name for name in wrong if name not in self.parameters]
        require(not buffers, "the buffers are not the plain ones", f"{where}: {buffers}")
        if self.case.strategy == "fsdp":
            wrong = [name for name in wrong if not self.is_rounding(name, expected[name], step)]
        require(not wrong, "the update is not the plain one", f"{where}: {wrong}")

    def is_rounding(self, name, expected, step):
        """The weights round once. The update has the roundings of every step so far in it."""
        epsilon = torch.finfo(expected.dtype).eps
        update = norm([expected - step.before[name]])
        allowed = epsilon * (norm([expected]) + self.case.steps * update)
        return norm([step.after[name] - expected]) <= allowed
