"""The plugins of one launch, registered with a pluggy manager of their own."""

import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pluggy

from hookloop import hookspecs
from hookloop._config.options import describe_error
from hookloop._config.problems import Problems, suggest
from hookloop._plugins.checks import (
    TASK_HOOKS,
    Spec,
    check_plugin,
    check_replacements,
    check_requirements,
    spec_of,
)
from hookloop._plugins.dispatch import dispatcher
from hookloop._plugins.guards import Guards
from hookloop._plugins.markers import PROJECT
from hookloop._plugins.plugin import Plugin

CORE = "core"

_IN_EVERY_STEP = (
    *("on_step_start", "fetch_batch", "on_batch_start", "compute_loss", "backward"),
    *("on_batch_end", "on_gradients", "optimizer_step", "on_step_end"),
    *("on_eval_batch_start", "on_eval_batch_end"),
)
_LATE_HOOKS = (
    *("train_step", "predict_batch", "build_rollout", "build_sampler", "on_retry"),
    *("fetch_run", "finish_saving", "store_run", "on_checkpoint_uploaded"),
)
"""Hooks that came after 0.1.0. A plugin that uses such a name in its own way goes on working."""
_OFFER_UPDATE = [
    name
    for name, spec in vars(hookspecs).items()
    if hasattr(spec, f"{PROJECT}_spec") and "update" in inspect.signature(spec).parameters
]


class Hooks:
    """Fires hooks by name, filling in `run`: `run.hook.on_media(name=..., kind=..., value=...)`."""

    __slots__ = ("__dict__", "__weakref__", "_guards")  # so that vars() holds the hooks alone

    def __init__(self, guards: Guards) -> None:
        self._guards = guards

    @contextmanager
    def timed(self, callback: Callable[[str, str, float], object]) -> Iterator[None]:
        """While this context is open, `callback(plugin, hook, seconds)` follows each call of an
        implementation, even one that raises.

        `plugin` is its name in the YAML, and `seconds` its own time on the host, without the
        implementations of hooks that it fires. A wrapper is reported twice, for its parts before
        and after the `yield`, and so without what it wraps. `state_dict` and `load_state_dict`
        count as hooks; core's defaults are not reported. `callback` must not raise or fire a hook.

        To open the context in one hook and close it in another, keep it in an `ExitStack`.
        """
        self._guards.timers.append(callback)
        try:
            yield
        finally:
            self._guards.timers.remove(callback)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        raise AttributeError(f"there is no hook '{name}'. {suggest(name, vars(self))}")


class Registry:
    """Owns the plugins of a launch, and the pluggy manager that calls them."""

    def __init__(
        self, plugins: Sequence[Plugin], problems: Problems, task_hooks: Sequence[str] = TASK_HOOKS
    ) -> None:
        """Checks `plugins`, and registers them if `problems` is still empty after that."""
        self.plugins = list(plugins)
        self.instances = {plugin.name: plugin.instance for plugin in plugins}
        self.guards = Guards()
        self._manager = pluggy.PluginManager(PROJECT)
        ours = vars(hookspecs)
        self._manager.add_hookspecs(_namespace({n: ours[n] for n in ours if n not in _LATE_HOOKS}))
        self._offered: list[object] = []
        for plugin in plugins:
            self._add_hookspecs(plugin, problems)
        self._taken = set(_LATE_HOOKS) & vars(self._manager.hook).keys()
        """The late hooks whose names a plugin offers for hooks of its own."""
        late = {name: ours[name] for name in _LATE_HOOKS if name not in self._taken}
        if late:
            self._manager.add_hookspecs(_namespace(late))
        self.specs = {
            name: Spec(name, caller.spec.argnames, caller.spec.opts["firstresult"], name in late)
            for name, caller in vars(self._manager.hook).items()
        }
        for plugin in plugins:
            check_plugin(plugin, self.specs, problems)
        check_replacements(plugins, self.specs, problems, task_hooks)
        check_requirements(plugins, problems)
        if not problems:
            for plugin in reversed(plugins):  # pluggy calls the last one registered first
                self._register(plugin)

    def __del__(self) -> None:
        # pluggy's manager refers to itself, and would keep the plugins alive until a collection.
        for holder in self._manager.get_plugins():
            self._manager.unregister(holder)

    def _add_hookspecs(self, plugin: Plugin, problems: Problems) -> None:
        for method in plugin.methods:
            if method.options and method.hook == "add_hookspecs":
                try:
                    if (offer := method.function()) not in self._offered:  # a class declared twice
                        self._manager.add_hookspecs(offer)
                        self._offered.append(offer)
                        if hasattr(offer, "timed") and hasattr(self._manager.hook, "timed"):
                            raise ValueError("the name 'timed' is taken by run.hook.timed")
                except Exception as error:
                    hint = "It takes no argument and returns a class of new @hookspec functions."
                    problems.add(plugin.error(f"failed: {describe_error(error)}. {hint}", method))

    def _register(self, plugin: Plugin) -> None:
        # pluggy gets a stand-in with nothing but the hooks: it compares plugins with ==, under
        # which two attrs instances with the same options are one.
        holder = _Holder()
        for method in plugin.methods:
            if method.options is None or (spec := spec_of(method, self.specs)) is None:
                continue
            function = method.function
            if method.option("wrapper"):
                guard = self.guards.wrapper(plugin, spec.name, function, has_result=spec.has_result)
            else:
                function = _adding_to_row(function) if spec.name == "derive_metrics" else function
                guard = self.guards.plain(plugin, spec.name, function)
            functools.update_wrapper(guard, function)  # pluggy reads the signature through this
            vars(guard)[f"{PROJECT}_impl"] = dict(method.options)
            setattr(holder, method.name, guard)
        self._manager.register(holder, plugin.name)

    def add_defaults(self, defaults: object) -> Callable[[], object]:
        """Registers core's work hooks that no plugin replaces, and returns what undoes that."""
        holder = _Holder()
        for name in self.specs:
            if hasattr(defaults, name) and not self.replaces(name) and name not in self._taken:
                setattr(holder, name, getattr(defaults, name))
        self._manager.register(holder, f"{CORE} {type(defaults).__name__}")
        return functools.partial(self._manager.unregister, holder)

    def bind(self, run: object, *, observers: bool = True) -> Hooks:
        hooks = Hooks(self.guards)
        left_out = [
            self._manager.get_plugin(plugin.name)
            for plugin in self.plugins
            if plugin.observes and not observers
        ]
        for name in self.specs:
            caller = self._manager.subset_hook_caller(name, left_out)
            setattr(hooks, name, functools.partial(caller, **_filled_in(name, run)))
        return hooks

    def speed_up(self, hooks: Hooks, run: object) -> Callable[[], object]:
        """Fixes the implementations of the hooks that each step fires, once all are registered.

        It returns what undoes that.
        """
        before = {name: getattr(hooks, name) for name in _IN_EVERY_STEP}
        for name in _IN_EVERY_STEP:
            fire = dispatcher(getattr(self._manager.hook, name), **_filled_in(name, run))
            setattr(hooks, name, fire)
        return functools.partial(vars(hooks).update, before)

    def order(self, hook: str) -> list[pluggy.HookImpl]:
        """The plugins' implementations of `hook` in the order of their calls, wrappers first."""
        if hook in self._taken:  # The question is about core's hook of that name.
            return []
        found = reversed(getattr(self._manager.hook, hook).get_hookimpls())
        return [impl for impl in found if not impl.plugin_name.startswith(f"{CORE} ")]

    def implementers(self, hook: str) -> list[Plugin]:
        by_name = {plugin.name: plugin for plugin in self.plugins}
        return [by_name[impl.plugin_name] for impl in self.order(hook)]

    def replaces(self, hook: str) -> bool:
        return any(not impl.wrapper for impl in self.order(hook))

    @property
    def optimizes_manually(self) -> bool:
        """Whether the task goes backward and steps by itself. It may know only once it is built."""
        return getattr(self.instances["task"], "manual_optimization", False) is True

    @property
    def sees_each_batch(self) -> bool:
        """Whether a plugin may keep or change the gradients after any one backward pass."""
        return self.optimizes_manually or self.may_steer("backward", "on_batch_end")

    def may_steer(self, *hooks: str) -> bool:
        """Whether any plugin other than an observer implements any of `hooks`."""
        return any(not plugin.observes for hook in hooks for plugin in self.implementers(hook))


@contextmanager
def naming(hooks: Hooks, update: str | None) -> Iterator[None]:
    """Has `hooks` fill in that name as `update`, in place of None."""
    partials = [vars(hooks)[name] for name in _OFFER_UPDATE]
    filled = [each.keywords for each in partials if isinstance(each, functools.partial)]
    for keywords in filled:
        keywords["update"] = update
    try:
        yield
    finally:
        for keywords in filled:
            keywords["update"] = None


def _filled_in(hook: str, run: object) -> dict[str, object]:
    return {"run": run, "update": None} if hook in _OFFER_UPDATE else {"run": run}


def _namespace(specs: dict[str, Any]) -> Any:
    return types.SimpleNamespace(**{n: spec for n, spec in specs.items() if not n.startswith("_")})


class _Holder:
    """What pluggy registers in a plugin's place. Its attributes are the guarded hooks."""


def _adding_to_row(derive: Callable[..., Any]) -> Callable[..., None]:
    """Puts a plugin's metrics in the row at once, so that the next plugin sees them."""
    wanted = list(inspect.signature(derive).parameters)

    def derive_metrics(run: object, metrics: dict[str, float]) -> None:
        offered: dict[str, Any] = {"run": run, "metrics": dict(metrics)}
        returned = derive(*(offered[name] for name in wanted))
        together = {**offered["metrics"], **(returned or {})}
        if taken := [name for name in metrics if together.get(name) is not metrics[name]]:
            raise ValueError(f"the metric '{taken[0]}' has a source already. Use another name.")
        metrics.update({name: float(value) for name, value in together.items()})

    return derive_metrics
