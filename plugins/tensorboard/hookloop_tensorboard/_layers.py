"""The model's trainable parameters that the options choose, and what is measured of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import Tensor
from torch.nn.parameter import is_lazy

from hookloop import ConfigError, Run
from hookloop.kit import is_sharded
from hookloop_tensorboard._measures import Histogram, histograms, norms


class LayerMonitor:
    """Owns the names of the chosen parameters, and measures their gradients and weights."""

    def __init__(self, run: Run, include: Sequence[str], exclude: Sequence[str]) -> None:
        self._run = run
        names = [name for name, _ in run.model.named_parameters()]
        for option, patterns in (("include", include), ("exclude", exclude)):
            for pattern in patterns:
                if not any(_matches(name, pattern) for name in names):
                    raise ConfigError(
                        f"tensorboard: the pattern '{pattern}' in {option} matches no parameter. "
                        f"The model has names such as {', '.join(names[:2] + names[2:][-2:])}."
                    )
        self._chosen = {
            name
            for name in names
            if any(_matches(name, pattern) for pattern in include)
            and not any(_matches(name, pattern) for pattern in exclude)
        }
        if not self._chosen:
            raise ConfigError("tensorboard: include and exclude leave no parameter. Widen them.")
        self.sharded = any(is_sharded(parameter) for parameter in run.model.parameters())
        self._sharded_in = run if self.sharded else None
        # Without shards, rank 0 has all that there is to know.
        self._takes_part = self.sharded or run.rank == 0

    def gradient_norms(self) -> dict[str, float]:
        """Of each module's own parameters, if it has a gradient."""
        modules: dict[str, list[Tensor]] = defaultdict(list)
        for name, parameter in self._trainable():
            module = name.rpartition(".")[0] or name  # the root module has no name
            modules[module] += [] if parameter.grad is None else [parameter.grad]
        if not modules:
            return {}
        found = norms(list(modules.values()), self._run.device, sharded_in=self._sharded_in)
        return {name: norm for name, norm in zip(modules, found, strict=True) if norm is not None}

    def weight_histograms(self) -> dict[str, Histogram]:
        if not (weights := dict(self._trainable())):
            return {}
        found = histograms(list(weights.values()), self._run.device, sharded_in=self._sharded_in)
        return dict(zip(weights, found, strict=True))

    def _trainable(self) -> Iterator[tuple[str, Tensor]]:
        """Looked up each time, because a plugin may freeze or thaw parameters in mid-run."""
        if not self._takes_part:
            return
        # The gradient of a parameter that no optimizer holds is never scaled, nor cleared.
        groups = (group for optimizer in self._run.optimizers for group in optimizer.param_groups)
        held = {id(parameter) for group in groups for parameter in group["params"]}
        for name, parameter in self._run.model.named_parameters():
            is_trained = parameter.requires_grad and id(parameter) in held
            if name in self._chosen and is_trained and not is_lazy(parameter):
                yield name, parameter


def _matches(parameter: str, pattern: str) -> bool:
    """Whether `pattern` names the parameter, or a module that it is in."""
    return fnmatchcase(parameter, pattern) or fnmatchcase(parameter, f"{pattern}.*")
