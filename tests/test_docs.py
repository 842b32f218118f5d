import re
import tomllib

import pytest
import yaml

import hookloop
from pages import follow
from support import ROOT, rows

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")]
PROJECTS = {
    file.parent.name: tomllib.loads(file.read_text())["project"]
    for file in ROOT.glob("plugins/*/pyproject.toml")
}


def test_the_page_on_ones_own_model_works():
    follow("docs/your-model.md")
    assert rows("runs/tagger")[-1]["val/accuracy"] > 0.99
    assert rows("runs/early")[-1]["step"] < rows("runs/wide")[-1]["step"] == 64


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_ci_runs_the_readmes_test_command():
    command = (ROOT / ".ci/run").read_text().splitlines()[-1]
    assert f"\n{command}\n" in (ROOT / "README.md").read_text()


def test_the_readmes_first_command_installs_just_what_the_quickstart_declares():
    command = re.search(r"```sh\n(.*)", (ROOT / "README.md").read_text())[1]
    config = yaml.safe_load((ROOT / command.split()[-1]).read_text())
    declared = {config["task"]["use"], *config["plugins"]}
    needed = {
        folder
        for folder, project in PROJECTS.items()
        if declared & project["entry-points"]["hookloop"].keys()
    }
    assert set(re.findall(r"\./plugins/(\S+)", command)) == needed


@pytest.mark.parametrize("folder", sorted(PROJECTS))
def test_a_plugin_has_the_version_of_core_and_requires_that_series(folder):
    series = hookloop.__version__.rpartition(".")[0]
    assert PROJECTS[folder]["version"] == hookloop.__version__
    assert f"hookloop>={series}" in PROJECTS[folder]["dependencies"]
