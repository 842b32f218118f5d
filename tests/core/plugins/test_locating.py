"""What `use` names: entry points of real dist-info folders, modules and files."""

import sys
from pathlib import Path

import pytest

import support
from hookloop import ConfigError
from hookloop._launch.recipe import load_recipe

PLUGIN = """
import attrs
from hookloop import hookimpl

@attrs.define
class Stop:
    at: int = {at}

    @hookimpl
    def on_step_end(self, run):
        if run.step == self.at:
            run.stop("far enough")
"""


def install(package, entry="stopper", source=None):
    """A distribution in the working directory, which is on sys.path."""
    Path(f"{package}.py").write_text(source or PLUGIN.format(at=2))
    info = Path(f"{package}-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[hookloop]\n{entry} = {package}:Stop\n")


def load(plugins, name="c.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"task: support:Regression\ntrain: {{steps: 5}}\nplugins: {plugins}")
    return {plugin.name: plugin.instance for plugin in load_recipe(name).registry.plugins[1:]}


def refusal(plugins):
    with pytest.raises(ConfigError) as caught:
        load(plugins)
    return str(caught.value)


def test_an_installed_plugin_runs_once_it_is_declared():
    install("acme")
    assert support.train(steps=5, sections={"plugins": {"stopper": {"at": 3}}}).step == 3


@pytest.mark.parametrize("plugins", ["", "{stopper: false}", "{stopper: off}"])
def test_a_plugin_that_is_not_declared_is_never_imported(plugins):
    install("acme")
    assert load(plugins) == {}
    assert "acme" not in sys.modules


def test_one_plugin_under_several_names():
    install("acme")
    found = load("{Stopper: , late: {use: stopper, at: 9}, direct: {use: 'acme:Stop', at: 1}}")
    assert {name: plugin.at for name, plugin in found.items()} == {
        "Stopper": 2,
        "late": 9,
        "direct": 1,
    }


def test_a_plugin_that_is_not_installed_says_how_to_get_it():
    install("acme")
    message = refusal("{stoper: }")
    assert message.startswith("c.yaml:3: plugins.stoper: no installed plugin is named 'stoper'.")
    assert "Did you mean 'stopper'?" in message
    assert "pip install" in message


def test_two_packages_with_one_name_must_be_told_apart():
    install("acme")
    install("other")
    message = refusal("{stopper: }")
    assert "acme 1.0" in message
    assert "other:Stop" in message
    assert type(load("{stopper: {use: 'other:Stop'}}")["stopper"]).__module__ == "other"


def test_a_failed_import_shows_its_line():
    install("acme", source="\nimport a_missing_dependency")
    assert refusal("{stopper: }").endswith(
        f"importing acme 1.0 failed at {Path.cwd()}/acme.py:2: ModuleNotFoundError: "
        "No module named 'a_missing_dependency'. Install it, or mend the name."
    )


@pytest.mark.parametrize("name", ["stopper", "absent"])
def test_an_optional_plugin_that_cannot_be_imported_is_left_out(name, caplog):
    install("acme", source="import a_missing_dependency")
    assert load(f"{{{name}: {{optional: true, at: 1}}}}") == {}
    assert f"left out: c.yaml:3: plugins.{name}" in caplog.text


def test_the_options_of_an_optional_plugin_are_checked_all_the_same():
    install("acme")
    assert "expected a whole number" in refusal("{stopper: {optional: true, at: soon}}")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ("mien.py:Stop", "Did you mean 'mine.py'?"),
        ("mine.py:Stpo", "Did you mean 'Stop'?"),
        ("mine.py", "as in mine.py:MyClass"),
        ("mine.", "no installed plugin is named 'mine.'"),
        ("mine.Stop", "put a colon before the class: mine:Stop."),
        ("broken.py:Stop", "SyntaxError: invalid syntax (broken.py, line 2)"),
        ("exits.py:Stop", "exits.py:1: SystemExit"),
        ("nowhere.module:Stop", "No module named 'nowhere'"),
        ("os:sep.missing", "has no 'missing'"),
        (":", "Empty module name"),
        ("x" * 300 + ".py:Stop", "there is no file"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_use(use, message):
    Path("mine.py").write_text(PLUGIN.format(at=2))
    Path("broken.py").write_text("\nclass class")
    Path("exits.py").write_text("raise SystemExit(0)")
    found = refusal(f"{{p: {{use: '{use}'}}}}")
    assert found.startswith("c.yaml:3: plugins.p.use: ")
    assert message in found


def test_a_file_is_beside_its_config_and_imports_its_neighbours():
    Path("conf").mkdir()
    Path("conf/neighbour.py").write_text("AT = 7")
    Path("conf/mine.py").write_text("from neighbour import AT\n" + PLUGIN.format(at="AT"))
    assert load("{p: {use: mine.py:Stop}}", "conf/c.yaml")["p"].at == 7


def test_a_file_is_run_once_and_again_when_it_is_edited():
    Path("mine.py").write_text(PLUGIN.format(at=1))
    first, second = load("{a: {use: mine.py:Stop}, b: {use: ./mine.py:Stop}}").values()
    assert type(first) is type(second)
    Path("mine.py").write_text(PLUGIN.format(at=2))
    assert load("{a: {use: mine.py:Stop}}")["a"].at == 2


def test_files_of_one_name_hide_neither_each_other_nor_a_module():
    json = sys.modules["json"]
    for at in (1, 2):
        Path(str(at)).mkdir()
        Path(f"{at}/json.py").write_text(PLUGIN.format(at=at))
    found = load("{a: {use: 1/json.py:Stop}, b: {use: 2/json.py:Stop}}")
    assert [plugin.at for plugin in found.values()] == [1, 2]
    assert sys.modules["json"] is json
