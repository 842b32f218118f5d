"""`hookloop init`. The packaging environment runs it from the wheel."""

from pathlib import Path

import pytest
import yaml
from jsonschema import validate

import support
from hookloop._cli.main import main
from hookloop._cli.schema import config_schema
from hookloop._launch.recipe import load_recipe
from pages import follow


def test_the_command_that_it_prints_trains_a_model_that_learns(capsys):
    assert main(["init", "a project/first"]) == 0
    assert capsys.readouterr().out.endswith("hookloop train 'a project/first/job.yaml'\n")
    assert main(["train", "a project/first/job.yaml", "train.device=cpu"]) == 0
    accuracy = support.rows("runs/job")[-1]["val/accuracy"]
    assert accuracy > 0.95
    assert capsys.readouterr().out.endswith(f"val/accuracy {accuracy:.4f}\n")


def test_the_page_on_installing_works():
    follow("docs/install.md")
    assert support.rows("runs/job")[-1]["step"] == 300


def test_the_config_is_valid_and_names_nothing_that_must_be_installed():
    assert main(["init"]) == 0
    validate(yaml.safe_load(Path("job.yaml").read_text()), config_schema())
    assert [plugin.entry_point for plugin in load_recipe("job.yaml").registry.plugins] == [None] * 2


@pytest.mark.parametrize("name", ["job.yaml", "task.py"])
def test_it_writes_nothing_where_either_file_is(name, capsys):
    Path(name).write_text("mine")
    assert main(["init"]) == 2
    assert f"will not overwrite {name}." in capsys.readouterr().err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {name: "mine"}


def test_it_does_not_write_through_a_dangling_link():
    Path("task.py").symlink_to("elsewhere.py")
    assert main(["init"]) == 2
    assert [path.name for path in Path().iterdir()] == ["task.py"]


def test_a_folder_that_cannot_be_made(capsys):
    Path("file").touch()
    assert main(["init", "file/project"]) == 2
    assert capsys.readouterr().err == "cannot write in file/project: Not a directory.\n"
