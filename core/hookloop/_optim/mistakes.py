"""Warns of three habits from hand-written loops that spoil a training without failing."""

import logging
import weakref
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer

from hookloop._distributed.reduction import leaves_of
from hookloop._model.search import attributes_of, parameter_paths

logger = logging.getLogger("hookloop")

_FIX_INSIDE = "Freeze it, or pass it to add_param_group: one that was built frozen is left out."
_FIX_OUTSIDE = "Put it in the model, give it to an optimizer in build_optimizer, or freeze it."


class Mistakes:
    """Owns the three checks, and the choice of the updates in which they look.

    A parameter outside the model shows only in the graph of a loss, and a walk through that takes
    time. So it is made in a launch's updates number 1, 2, 4, 8 and so on.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        plugins: Mapping[str, object],
        is_stepping: Callable[[], bool],
        *,
        speaks: bool,
    ) -> None:
        self.wants_losses = False
        self._updates = 0
        self._untrained = _UntrainedParameters(model, optimizers, plugins, speaks=speaks)
        self._in_eval_mode = _left_in_eval_mode(model, "") if speaks else {}
        self._stray_steps = _StraySteps(optimizers, is_stepping)

    def begin_update(self) -> None:
        self._updates += 1
        self.wants_losses = self._untrained.is_due and self._updates.bit_count() == 1
        if self._in_eval_mode:  # By now a plugin has had the chance to call train() on them.
            _warn_of_eval_mode(self._in_eval_mode)
            self._in_eval_mode = {}

    def look_at(self, loss: object) -> None:
        if isinstance(loss, Tensor):
            self._untrained.look_at(loss)

    def check_between_steps(self) -> None:
        self._untrained.check()

    def close(self) -> None:
        self._stray_steps.close()


class _UntrainedParameters:
    """Owns the tensors that have been seen to get a gradient while they are in no optimizer."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        plugins: Mapping[str, object],
        *,
        speaks: bool,
    ) -> None:
        self.is_due = speaks
        self._model = model
        self._optimizers = optimizers
        self._plugins = plugins
        self._seen: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        """By id, each such tensor with its version, which rises if other code trains it."""

    def look_at(self, loss: Tensor) -> None:
        self._seen = {key: entry for key, entry in self._seen.items() if entry[0]() is not None}
        groups = (group["params"] for each in self._optimizers for group in each.param_groups)
        for leaf in leaves_of(loss).difference(*groups, self._model.parameters()):
            self._seen.setdefault(id(leaf), (weakref.ref(leaf), leaf._version))

    def check(self) -> None:
        """Between steps, a gradient that is left is one that no optimizer has used."""
        if not self.is_due:
            return
        left = {p: name for name, p in self._model.named_parameters() if p.grad is not None}
        groups = (group["params"] for each in self._optimizers for group in each.param_groups)
        untrained = set(left).difference(*groups)  # Manual optimization leaves the others' too.
        if name := next((name for p, name in left.items() if p in untrained), None):
            self._warn(f"'{name}'", _FIX_INSIDE)
        elif self._seen and (name := self._outside()):
            self._warn(name, _FIX_OUTSIDE)

    def _outside(self) -> str | None:
        for reference, version in self._seen.values():
            leaf = reference()
            if leaf is not None and leaf.grad is not None and leaf._version == version:
                if path := parameter_paths(self._plugins).get(leaf):
                    if isinstance(leaf, nn.Parameter) or leaf.numel() == 1:
                        return f"'{path}'"
                elif isinstance(leaf, nn.Parameter):  # Any other tensor may be an input.
                    return f"a parameter of shape {tuple(leaf.shape)} outside the model"
        self._seen.clear()
        return None

    def _warn(self, what: str, fix: str) -> None:
        self.is_due = False
        self._seen.clear()
        logger.warning(
            "%s gets a gradient but is in no optimizer, so it is not trained. %s", what, fix
        )


class _StraySteps:
    """Owns a hook on the `step` of each optimizer, and of any inside it, during the launch."""

    def __init__(self, optimizers: Sequence[Optimizer], is_stepping: Callable[[], bool]) -> None:
        self._is_stepping = is_stepping
        self._warned = False
        held = [value for each in optimizers for value in attributes_of(each).values()]
        self._handles = [
            optimizer.register_step_pre_hook(self._check)
            for optimizer in (*optimizers, *(each for each in held if isinstance(each, Optimizer)))
            if hasattr(optimizer, "_optimizer_step_pre_hooks")  # A wrapper may be no Optimizer.
        ]

    def _check(self, optimizer: Optimizer, *_: object) -> None:
        if not self._is_stepping() and not self._warned:
            self._warned = True
            logger.warning(
                "%s.step() was called outside optimizer_step. That update is not clipped, checked "
                "for NaNs or counted, and its gradient may not be weighted or summed over ranks. "
                "Return the loss from compute_loss and leave backward and step to the loop, "
                "implement optimizer_step, or in manual optimization call run.apply_gradients. In "
                "a LightningModule, call the step of what self.optimizers() returns.",
                type(optimizer).__name__,
            )

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


def _warn_of_eval_mode(modules: Mapping[str, nn.Module]) -> None:
    names = [
        name
        for name, module in modules.items()
        if not module.training and any(p.requires_grad for p in module.parameters())
    ]
    if names:
        logger.warning(
            "'%s'%s has trainable parameters but is in eval mode, so its dropout is off and its "
            "running statistics stand still. Pretrained models come that way: call train() on the "
            "model in build_model. If you mean it, call eval() on the module in on_train_start.",
            names[0],
            f" (and {len(names) - 1} more)" if names[1:] else "",
        )


def _left_in_eval_mode(parent: nn.Module, prefix: str) -> dict[str, nn.Module]:
    """The outermost such modules. A frozen norm layer is a usual choice, and so is whatever a
    model's own `train` method does."""
    if type(parent).train is not nn.Module.train:
        return {}
    found: dict[str, nn.Module] = {}
    for name, child in parent.named_children():
        if child.training:
            found |= _left_in_eval_mode(child, f"{prefix}{name}.")
        elif not isinstance(child, nn.modules.batchnorm._NormBase):
            found[prefix + name] = child
    return found
