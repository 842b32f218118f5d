"""The `optimizer` section, and the optimizers that it describes."""

import fnmatch
import inspect
from typing import Any

import attrs
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookloop._config import options
from hookloop._config.problems import Problems, closest
from hookloop._config.schema import DEFAULT_USE
from hookloop._config.tree import Node, Text
from hookloop._config.writer import plain_options
from hookloop._plugins.locate import locate
from hookloop.kit import is_sharded

SPEED_OPTIONS = ("fused", "foreach", "capturable", "differentiable")

_SWITCH = "decay_biases_and_norms"
_OF_A_GROUP = ("match", "ndim", "use")
_ONLY_MATRICES = ". Give it the matrices alone, as in `groups: {matrices: {use: muon, ndim: 2}}`."
_TORCH = {
    name.lower(): cls
    for name, cls in vars(torch.optim).items()
    if isinstance(cls, type) and issubclass(cls, Optimizer) and cls is not Optimizer
}


@attrs.frozen
class _Choice:
    """Owns a class of optimizer and its validated options."""

    use: str
    cls: Any
    options: dict[str, Any]
    node: Node

    @classmethod
    def read(cls, node: Node, ours: tuple[str, ...]) -> "_Choice":
        use, target = _locate(node)
        return cls(use, target, _read_options(node, target, {}, ours), node)

    def build(self, model: nn.Module, groups: list[dict[str, Any]]) -> Optimizer:
        fused = {"fused": True} if self._can_fuse(model, groups) else {}
        try:
            optimizer: Optimizer = self._class_for(model)(groups, **self.options, **fused)
        except ValueError as error:
            fix = _ONLY_MATRICES if self.cls.__name__ == "Muon" else ""
            raise self.node.error(f"{self.use} refuses the model: {error}{fix}") from error
        if fused and not isinstance(optimizer, torch.optim.Adam):  # Adam takes no sparse gradient.
            optimizer.register_step_pre_hook(_unfuse_if_sparse)
        return optimizer

    def _class_for(self, model: nn.Module) -> Any:
        if self.cls is _TORCH.get("muon") and any(map(is_sharded, model.parameters())):
            from hookloop._optim.sharded_muon import Muon

            return Muon
        return self.cls

    def _can_fuse(self, model: nn.Module, groups: list[dict[str, Any]]) -> bool:
        settings = [self.options | group for group in groups]
        if self.cls not in _TORCH.values() or any(k in s for s in settings for k in SPEED_OPTIONS):
            return False
        # Fused SGD fails when one parameter gets its first momentum later than another.
        if any(setting.get("momentum") for setting in settings):
            return False
        is_adam = issubclass(self.cls, torch.optim.Adam)
        if not is_adam and any(map(is_sharded, model.parameters())):  # no other fuses on shards
            return False
        if any(getattr(module, "sparse", False) is True for module in model.modules()):
            return False
        try:  # which classes fuse on which devices and types changes with each release: ask
            for device, dtype in {(p.device, p.dtype) for group in groups for p in group["params"]}:
                probe = nn.Parameter(torch.zeros(1, device=device, dtype=dtype))
                probe.grad = torch.zeros_like(probe)
                self.cls([probe], **self.options, fused=True).step()
        except (TypeError, RuntimeError):
            return False
        return True


@attrs.frozen
class _Group:
    """Owns one entry of `optimizer.groups`: which parameters it takes, and how they are trained."""

    patterns: list[str]
    ndim: int | None
    options: dict[str, Any]
    """Those that replace the options of the section's optimizer."""
    own: _Choice | None
    """The group's own optimizer, if it names one."""
    node: Node

    @classmethod
    def read(cls, node: Node, optimizer: type[Optimizer], inherited: dict[str, Any]) -> "_Group":
        match, dimensions = node.child("match"), node.child("ndim")
        if match.is_null and dimensions.is_null:
            raise node.error("a group needs a pattern, as in `match: head.*`, or `ndim`.")
        patterns = ["*"] if match.is_null else options.read(match, list[str])
        ndim = None if dimensions.is_null else options.read(dimensions, int)
        if node.child("use").is_null:
            given = _read_options(node, optimizer, inherited, _OF_A_GROUP)
            return cls(patterns, ndim, given, None, node)
        return cls(patterns, ndim, {}, _Choice.read(node, _OF_A_GROUP), node)

    def takes(self, parameter: nn.Parameter, names: list[str]) -> bool:
        if not _matches(names, self.patterns):
            return False
        return self.ndim is None or len(parameter.shape) == self.ndim

    def resolved(self) -> dict[str, Any]:
        ndim = {} if self.ndim is None else {"ndim": self.ndim}
        given = self.options if self.own is None else {"use": self.own.use, **self.own.options}
        return {"match": self.patterns, **ndim, **given}


@attrs.frozen
class OptimizerRecipe:
    """Owns the validated `optimizer` section, from which it builds the optimizers for a model."""

    _main: _Choice
    _groups: dict[str, _Group]
    _decay_all: bool
    _node: Node

    @classmethod
    def read(cls, node: Node) -> "OptimizerRecipe":
        use, target = _locate(node)
        problems, given, groups, decay_all = Problems(), {}, {}, True
        with problems.gather():
            given = _read_options(node, target, {}, ("use", "groups", _SWITCH))
        with problems.gather():
            decay_all = node.child(_SWITCH).is_null or options.read(node.child(_SWITCH), bool)
        with problems.gather():
            for name, group in node.child("groups").entries().items():
                with problems.gather():
                    groups[name] = _Group.read(group, target, given)
        problems.raise_any()
        return cls(_Choice(use, target, given, node), groups, decay_all, node)

    def defaults(self) -> dict[str, Any]:
        parameters = inspect.signature(self._main.cls).parameters.values()
        found = {p.name: p.default for p in parameters if p.default is not p.empty}
        return plain_options({k: v for k, v in found.items() if k not in SPEED_OPTIONS}) | {
            _SWITCH: True,
            "groups": {},
        }

    def resolved(self) -> dict[str, Any]:
        groups = {name: group.resolved() for name, group in self._groups.items()}
        given = {**self._main.options, _SWITCH: self._decay_all, "groups": groups}
        return {"use": self._main.use, **self.defaults(), **plain_options(given)}

    def build(self, model: nn.Module) -> Optimizer | list[Optimizer]:
        """The section's optimizer comes first, unless the groups' own leave it no parameter."""
        own = {name: group.own for name, group in self._groups.items() if group.own is not None}
        groups = self._parameter_groups(model)
        shares = [(self._main, [group for group in groups if group.get("name") not in own])]
        shares += [(own[name], [g for g in groups if g.get("name") == name]) for name in own]
        optimizers = [choice.build(model, share) for choice, share in shares if share]
        return optimizers if len(optimizers) > 1 else optimizers[0]

    def _parameter_groups(self, model: nn.Module) -> list[dict[str, Any]]:
        # A tied weight has several names, and any of them may be the one that the user knows.
        names: dict[nn.Parameter, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.requires_grad:
                names.setdefault(parameter, []).append(name)
        if not names:
            raise self._node.error("the model has no trainable parameter.")
        self._check_patterns([name for aliases in names.values() for name in aliases])
        undecayed = set() if self._decay_all else _biases_and_norms(model)
        members: dict[tuple[str | None, bool], list[nn.Parameter]] = {
            (name, decays): [] for name in (None, *self._groups) for decays in (True, False)
        }
        for parameter, aliases in names.items():
            matching = (n for n, group in self._groups.items() if group.takes(parameter, aliases))
            members[next(matching, None), parameter not in undecayed].append(parameter)
        for name, group in self._groups.items():
            if not any(group.takes(parameter, aliases) for parameter, aliases in names.items()):
                raise group.node.error(f"no parameter that it matches has ndim {group.ndim}.")
            if not members[name, True] and not members[name, False]:
                raise group.node.error("earlier groups take all its parameters. Move it up.")
        return [
            {
                "params": parameters,
                **({} if name is None else {"name": name, **self._groups[name].options}),
                **({} if decays else {"weight_decay": 0.0}),
            }
            for (name, decays), parameters in members.items()
            if parameters
        ]

    def _check_patterns(self, names: list[str]) -> None:
        problems = Problems()
        for group in self._groups.values():
            for pattern in group.patterns:
                if not _matches(names, [pattern]):
                    example = closest(pattern, names) or names[0]
                    message = f"'{pattern}' matches no trainable parameter. One is '{example}'."
                    problems.add(group.node.child("match").error(message))
        problems.raise_any()


def _unfuse_if_sparse(optimizer: Optimizer, *_: object) -> None:
    """A model that calls `F.embedding(sparse=True)` itself shows that only in its gradients."""
    for group in optimizer.param_groups:
        if group["fused"] and any(p.grad is not None and p.grad.is_sparse for p in group["params"]):
            group["fused"] = False


def _locate(node: Node) -> tuple[str, type[Optimizer]]:
    use = node.child("use")
    use = use.holding(Text(DEFAULT_USE["optimizer"])) if use.is_null else use
    found = locate(use, _TORCH)
    if not (isinstance(found.target, type) and issubclass(found.target, Optimizer)):
        raise use.error(f"{found.use} is no subclass of torch.optim.Optimizer.")
    return found.use, found.target


def _read_options(
    node: Node, cls: type[Optimizer], inherited: dict[str, Any], ours: tuple[str, ...]
) -> dict[str, Any]:
    given = options.read_arguments(node, cls, skip=1, besides=ours, inherited=inherited)
    if cls in _TORCH.values():  # torch checks the ranges, and needs no model for it
        try:
            cls([nn.Parameter(torch.zeros(1, 1))], **inherited | given)
        except (ValueError, RuntimeError, AssertionError) as error:
            raise node.error(f"{cls.__name__} refuses these options: {error}") from None
    return given


def _matches(names: list[str], patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _biases_and_norms(model: nn.Module) -> set[nn.Parameter]:
    return {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if _is_vector(parameter, module)
        or name == "bias"
        or isinstance(module, nn.LayerNorm | nn.RMSNorm)
    }


def _is_vector(parameter: nn.Parameter, module: nn.Module) -> bool:
    """A lazy parameter has no shape yet. Of torch's lazy modules, only the norms have vectors."""
    return hasattr(module, "num_features") if is_lazy(parameter) else parameter.ndim < 2
