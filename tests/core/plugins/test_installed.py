"""Other people's packages: built by setuptools, installed by pip, and seen by the command."""

import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from jsonschema import Draft7Validator

import support
from hookloop._cli.main import main
from hookloop._plugins import locate

PROJECT = """
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"

[project]
name = "{name}"
version = "1.0"
description = "All about {name}."
entry-points.hookloop = {{{entries}}}
"""
PLUGIN = '''
import attrs
from hookloop import hookimpl

print("a banner")

@attrs.define
class Stop:
    at: int = 2
    """The last step."""

    @hookimpl
    def on_step_end(self, run):
        if run.step == self.at:
            run.stop("far enough")

@attrs.define
class Mistyped:
    at: "Unknown" = 2
'''
PACKAGES = {
    "brake": (PLUGIN, 'stopper = "brake:Stop", twin = "brake:Stop", mistyped = "brake:Mistyped"'),
    "rival": (PLUGIN, 'twin = "rival:Stop"'),
    "faulty": ("raise RuntimeError('no licence')", 'broken = "faulty:Stop"'),
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    root = tmp_path_factory.mktemp("packages")
    for name, (source, entries) in PACKAGES.items():
        (root / name).mkdir()
        (root / name / f"{name}.py").write_text(source)
        (root / name / "pyproject.toml").write_text(PROJECT.format(name=name, entries=entries))
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    subprocess.run([*install, "--target", root / "site", *(root / n for n in PACKAGES)], check=True)
    return root / "site"


@pytest.fixture(autouse=True)
def _installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    Path("c.yaml").write_text("task: support:Regression\ntrain: {steps: 5, device: cpu}")
    yield
    for name in PACKAGES:
        sys.modules.pop(name, None)


def test_a_plugin_is_found_and_its_neighbours_do_no_harm(caplog):
    assert main(["train", "c.yaml", "plugins.stopper.at=3"]) == 0
    assert support.rows("runs/c")[-1]["step"] == 3
    assert not {"rival", "faulty"} & set(sys.modules)
    assert "no licence" not in caplog.text


def test_one_that_raises_on_import_fails_the_run_that_declares_it(capsys):
    assert main(["train", "c.yaml", "plugins.broken=true"]) == 2
    message = capsys.readouterr().err
    assert "plugins.broken: importing faulty 1.0 failed" in message
    assert message.endswith("faulty.py:1: RuntimeError: no licence\n")
    assert not Path("runs").exists()


def test_two_that_claim_one_name_are_both_named(capsys):
    assert main(["train", "c.yaml", "plugins.twin=true"]) == 2
    message = capsys.readouterr().err
    assert all(words in message for words in ("brake 1.0", "rival 1.0", "both provide 'twin'"))
    assert main(["train", "c.yaml", "plugins.twin.use=rival:Stop"]) == 0


def test_a_config_with_many_plugins_reads_the_entry_points_once():
    unknown = [f"plugins.unknown{n}.optional=true" for n in range(5)]
    with mock.patch.object(locate, "entry_points", wraps=locate.entry_points) as scan:
        assert main(["check", "c.yaml", "plugins.stopper.at=3", *unknown]) == 0
    assert scan.call_args_list.count(mock.call(group="hookloop")) == 1


def test_plugins_lists_them_all(capsys):
    assert main(["plugins"]) == 0
    lines = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    pairs = [("stopper", "brake"), ("twin", "brake"), ("twin", "rival"), ("broken", "faulty")]
    assert lines >= {f"{name} {owner} 1.0 All about {owner}." for name, owner in pairs}


def test_schema_describes_the_sound_one_and_warns_of_the_others(capsys, caplog):
    assert main(["schema"]) == 0
    schema = json.loads(capsys.readouterr().out)  # so the banner is not in it
    at = schema["definitions"]["plugin.stopper"]["properties"]["at"]
    assert at["description"] == "The last step."
    assert all(words in caplog.text for words in ("no licence", "both provide 'twin'", "'Unknown'"))
    accepted = {
        name: Draft7Validator(schema).is_valid({"task": "a.py:A", "plugins": {name: {"ta": 1}}})
        for name in ("stopper", "broken", "twin", "mistyped")
    }
    assert accepted == {"stopper": False, "broken": True, "twin": True, "mistyped": True}
