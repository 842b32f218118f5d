"""Refuses, at load, the hook implementations that pluggy would ignore or call wrongly."""

import inspect
import re
from collections.abc import Iterator, Mapping, Sequence

import attrs

from hookloop._config.options import option_fields
from hookloop._config.problems import Problems, closest, suggest
from hookloop._plugins import wrappers
from hookloop._plugins.lightning_hooks import COUNTERPARTS
from hookloop._plugins.locate import PLUGIN_GROUP, installed
from hookloop._plugins.plugin import Method, Plugin

TASK_HOOKS = ("build_dataset", "build_model", "compute_loss")
WRAP_ONLY = ("fetch_batch", "evaluate")
_STORAGE = ("save_checkpoint", "load_checkpoint")
_NO_RESULT = ("init_distributed", "backward", "optimizer_step", "evaluate", "train_step")


@attrs.frozen
class Spec:
    """What a hook offers to its implementations, and expects of them."""

    name: str
    arguments: tuple[str, ...]
    replaceable: bool
    """Whether one implementation does the work, where otherwise all are called."""
    is_late: bool = False
    """Whether core took the name after plugins were free to use it for something else."""

    @property
    def has_result(self) -> bool:
        return self.replaceable and self.name not in _NO_RESULT


def spec_of(method: Method, specs: Mapping[str, Spec]) -> Spec | None:
    """The hook that `method` is meant for. One with a late hook's name must say that it is."""
    spec = specs.get(method.hook)
    meant_otherwise = method.options is None or method.option("optionalhook")
    return None if spec is not None and spec.is_late and meant_otherwise else spec


def check_plugin(plugin: Plugin, specs: Mapping[str, Spec], problems: Problems) -> None:
    methods = plugin.methods
    for method in methods:
        for message in _mistakes(plugin, method, specs):
            problems.add(plugin.error(message, method))
    name = type(plugin.instance).__name__
    halves = [half for half in ("state_dict", "load_state_dict") if hasattr(plugin.instance, half)]
    if len(halves) == 1:
        message = f"{name} has only {halves[0]}. Give it both state_dict and load_state_dict."
        problems.add(plugin.error(message))
    if "observer" in option_fields(type(plugin.instance)):
        message = f"{name}.observer is an option. Write `observer: ClassVar[bool] = True`."
        problems.add(plugin.error(message))
    if not halves and not any(method.options or spec_of(method, specs) for method in methods):
        problems.add(plugin.error(f"{name} implements no hook. Mark its hooks with @hookimpl."))


def check_replacements(
    plugins: Sequence[Plugin],
    specs: Mapping[str, Spec],
    problems: Problems,
    task_hooks: Sequence[str],
) -> None:
    owners: dict[str, Plugin] = {}
    for plugin in plugins:
        for method in plugin.methods:
            spec = spec_of(method, specs)
            if method.options and not method.option("wrapper") and spec and spec.replaceable:
                if spec.name in owners:
                    message = (
                        f"replaces {spec.name}, and so does '{owners[spec.name].name}'. "
                        "Remove one, or make one a wrapper with @hookimpl(wrapper=True)."
                    )
                    problems.add(plugin.error(message, method))
                owners[spec.name] = plugin
    if plugins and (task := plugins[0]).name == "task":  # else it was not found, which is reported
        unmarked = [method.name for method in task.methods if method.options is None]
        spared = ["build_dataset"] if "build_rollout" in owners else []
        present = [*owners, *unmarked, *spared]
        if missing := ", ".join(name for name in task_hooks if name not in present):
            message = f"a task must implement {missing}. Add that, marked with @hookimpl."
            problems.add(task.error(message))


def check_requirements(plugins: Sequence[Plugin], problems: Problems) -> None:
    """A plugin lists the classes of the plugins that it needs in `required_plugins`."""
    for plugin in plugins:
        own = type(plugin.instance)
        required = inspect.getattr_static(own, "required_plugins", ())
        if not isinstance(required, tuple | list) or not all(map(inspect.isclass, required)):
            fix = "Write `required_plugins: ClassVar = (OtherPlugin,)`."
            problems.add(plugin.error(f"{own.__name__}.required_plugins must list classes. {fix}"))
            continue
        for cls in required:
            if not any(isinstance(other.instance, cls) for other in plugins):
                use = f"{cls.__module__}:{cls.__qualname__}"
                package = cls.__module__.partition(".")[0]
                names = [
                    entry.name
                    for entry in installed(PLUGIN_GROUP)
                    if entry.module.partition(".")[0] == package and entry.attr == cls.__name__
                ]
                how = f"`{names[0]}:`" if names else f"an entry with `use: {use}`"
                message = f"{own.__name__} needs the plugin {cls.__name__}. Add {how} to `plugins`."
                problems.add(plugin.error(message))


def _mistakes(plugin: Plugin, method: Method, specs: Mapping[str, Spec]) -> Iterator[str]:
    spec = spec_of(method, specs)
    if method.options is None:
        if spec is not None:
            yield "has a hook's name but would never run. Mark it with @hookimpl, or rename it."
        return
    if spec is None and not method.option("optionalhook"):
        if counterpart := COUNTERPARTS.get(method.hook):
            yield f"is Lightning's hook. Its counterpart here is {counterpart}."
            return
        match = closest(re.sub("validation|test", "eval", method.hook), specs)
        yield "is no hook. " + (
            f"Did you mean '{match}'?"
            if match
            else "`hookloop hooks` lists them. For another plugin's hook, add optionalhook=True."
        )
        return
    yield from _argument_mistakes(method, spec)
    is_generator = inspect.isgeneratorfunction(inspect.unwrap(method.function))
    if inspect.iscoroutinefunction(method.function) or inspect.isasyncgenfunction(method.function):
        yield "is async, and nothing would await it. Make it a plain def."
    elif method.option("hookwrapper"):
        yield "uses the old hookwrapper=True. Use wrapper=True and `return (yield)`."
    elif method.option("wrapper"):
        yield from _wrapper_mistakes(method, spec)
    elif is_generator:
        yield (
            "is a generator, so its body would never run as a hook. Mark it "
            "@hookimpl(wrapper=True), or return a value instead of yielding."
        )
    elif method.hook in WRAP_ONLY:
        yield "can only be wrapped. Mark it @hookimpl(wrapper=True) and `return (yield)`."
    elif spec is not None and spec.replaceable and plugin.optional:
        yield "replaces work, but an optional plugin may only observe. Remove 'optional'."
    elif spec is not None and spec.replaceable and plugin.observes and spec.name not in _STORAGE:
        yield "replaces work, but the class says that it only observes. Remove `observer = True`."


def _argument_mistakes(method: Method, spec: Spec | None) -> Iterator[str]:
    if inspect.ismethod(method.function):
        first = next(iter(inspect.signature(method.function.__func__).parameters.values()), None)
        if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
            yield "has no parameter for the plugin itself. Put 'self' first."
            return
        if spec is not None and first.name in spec.arguments:
            yield f"would get the plugin itself as '{first.name}'. Put 'self' first."
    for name, parameter in inspect.signature(method.function).parameters.items():
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            stars = "**" if parameter.kind is parameter.VAR_KEYWORD else "*"
            yield f"takes {stars}{name}, which would arrive empty. Name the arguments it wants."
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"makes '{name}' keyword-only, so it would not be passed. Remove the '*'."
        elif spec is not None and name not in spec.arguments:
            hint = suggest(name, spec.arguments)
            yield f"takes '{name}', which {spec.name} does not offer. {hint}"
        elif parameter.default is not parameter.empty:
            yield f"gives '{name}' a default, which can hide the real value. Remove the default."


def _wrapper_mistakes(method: Method, spec: Spec | None) -> Iterator[str]:
    if not inspect.isgeneratorfunction(method.function):
        yield "is a wrapper that never yields. Write `return (yield)` where the hook should run."
    elif definition := wrappers.definition_of(method.function):
        if wrappers.yields_twice(definition):
            yield "yields twice, but a wrapper runs its hook exactly once. Keep one yield."
        if spec is not None and spec.has_result and wrappers.never_returns(definition):
            yield "never returns, which would erase the hook's result. Write `return (yield)`."
