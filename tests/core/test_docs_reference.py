"""docs/config.md and docs/hooks.md say what the code does."""

import importlib.util
import re
from pathlib import Path

import attrs
import pytest

import hookloop
import support
from hookloop import hookspecs
from hookloop._config import layers, problems, reader, tree
from hookloop._launch.recipe import load_recipe

DOCS = support.ROOT / "docs"

_spec = importlib.util.spec_from_file_location("generate", DOCS / "generate.py")
generate = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(generate)


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def examples(language):
    return re.findall(rf"```{language}\n(.*?)```", page("config.md"), re.DOTALL)


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_page_has_not_drifted(name):
    assert page(name) == generate.regenerated(page(name)), "Run `python docs/generate.py`."


def test_every_hook_and_public_name_has_an_entry():
    hooks = [name for name, value in vars(hookspecs).items() if hasattr(value, "hookloop_spec")]
    of_run = [f"run.{name}" for name in dir(hookloop.Run) if name[0] != "_"]
    exported = [f"hookloop.{n}" for n in {*hookloop.__all__} - {"Run", "hookimpl", "hookspec"}]
    entries = re.findall(r"^(?:###|\|) `([\w.]+)`", page("hooks.md"), re.MULTILINE)
    assert {*hooks, *of_run, *exported} <= set(entries)


def test_the_stated_limits_are_the_codes():
    limits = page("config.md").partition("## Limits")[2].partition("<!--")[0]
    stated = [int(n.replace(",", "")) for n in re.findall(r"\| (\d[\d,]*\d)", limits)]
    assert stated == [
        reader.MAX_BYTES / 1024,
        reader.MAX_VALUES,
        tree.MAX_DEPTH,
        layers.MAX_FILES,
        problems.MAX_PROBLEMS,
    ]


def test_the_yaml_examples_load():
    names = [Path(f"{index}.yaml") for index, _ in enumerate(examples("yaml"))]
    for name, text in zip(names, examples("yaml"), strict=True):
        name.write_text(text)
    resolved = load_recipe({"extends": names}).config.to_dict()
    assert resolved["optimizer"]["groups"]["positions"]["weight_decay"] == 0


def test_the_example_schedule_gives_its_rates():
    Path("rates.py").write_text(examples("python")[0])
    sections = {"schedule": {"use": "rates.py:inverse_sqrt", "warmup_steps": 2}}
    run = support.train(steps=4, log_every=1, sections=sections)
    rates = [row["train/lr"] for row in support.rows(run)]
    assert rates == pytest.approx([0.0005, 0.001, 0.0008165, 0.0007071], rel=1e-4)


@attrs.define
class Source:
    path: Path
    """A file | folder."""


@attrs.define
class Nested:
    sources: dict[str, Source] = attrs.field(factory=dict)
    """Where to
    read."""


@attrs.define
class Undocumented:
    size: int = 1


def test_nested_options_are_listed_and_none_may_lack_a_description():
    assert generate.options_table(Nested).splitlines()[2:] == [
        "| `sources` | mapping to section | `{}` | Where to read. |",
        r"| `sources.NAME.path` | path | required | A file \| folder. |",
    ]
    with pytest.raises(ValueError, match=r"Undocumented\.size needs a docstring"):
        generate.options_table(Undocumented)
