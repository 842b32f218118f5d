"""`hookloop new-plugin`, and the tutorial that uses it."""

import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hatchling.builders.wheel import WheelBuilder

import hookloop
from augmenting import JsonStore, pause_after
from hookloop._cli.main import main
from pages import follow
from processes import in_a_process
from support import ROOT, plugin


def installed_and_tested(folder):
    """Builds the wheel, puts its content on the path, and runs the tests."""
    (wheel,) = WheelBuilder(str(Path(folder).absolute())).build(versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")

    def test():
        sys.path.append(str(Path("site").absolute()))
        sys.modules["pytest"] = None  # the kit must do without
        (file,) = Path(folder).glob("tests/test_*.py")
        exec(file.read_text(), scope := {})
        tests = [function for name, function in scope.items() if name.startswith("test_")]
        for function in tests:
            function(*[Path("run")] * function.__code__.co_argcount)
        return len(tests)

    outcome = in_a_process(test)
    assert outcome.code == 0, outcome.trace
    return Path(wheel).name, outcome.value


@pytest.mark.parametrize(("name", "stem"), [("hookloop-big-steps2", "big_steps2"), ("run", "run")])
def test_the_package_builds_and_passes_its_tests(name, stem):
    assert main(["new-plugin", name]) == 0
    (folder,) = Path().iterdir()
    assert folder.name == f"hookloop-{stem}".replace("_", "-")
    assert installed_and_tested(folder) == (f"hookloop_{stem}-0.1.0-py3-none-any.whl", 2)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        *((name, "small letters") for name in ("", "My", "a_b", "a/b", "../a", "2d", "é", "a\n")),
        ("task", "reserved"),
        ("plateau", "taken by hookloop-early-stop"),
        ("mine", "hookloop-mine exists"),
        ("a" * 240, "cannot write"),  # the folder's name fits, and the test's does not
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_name_is_refused_and_nothing_is_written(name, words, capsys):
    Path("hookloop-mine").mkdir()
    assert main(["new-plugin", name]) == 2
    assert words in capsys.readouterr().err
    assert list(Path().rglob("*")) == [Path("hookloop-mine")]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the page's function needs a fork")
def test_the_tutorial_works():
    follow("docs/plugins.md")
    page = (ROOT / "docs/plugins.md").read_text()
    shutil.copy(*shlex.split(re.search(r"^cp (.*)", page, re.M)[1]))
    wheel, tests = installed_and_tested("hookloop-auto-clip")
    assert (f"pip install dist/{wheel}\n" in page, tests) == (True, 1)

    raw, applied = [], []

    def measure(run):
        raw.append(run.grad_norm)
        yield
        applied.append(torch.cat([p.grad.flatten() for p in run.model.parameters()]).norm().item())

    for _ in range(2):
        plugins = [JsonStore(), pause_after(14), plugin(on_gradients=measure)]
        hookloop.train("clipped.yaml", overrides=["run.dir=resumed"], plugins=plugins)

    limits = [np.median(raw[: step + 1]) for step in range(40)]
    assert applied == pytest.approx(np.minimum(raw, limits), 1e-5)
    assert applied != pytest.approx(raw, 0.01)
