"""The `hookloop` command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import hookloop
import support
from hookloop._cli.main import main

CONFIG = """\
task: {use: support:Regression}
train: {steps: 2, batch_size: 4, device: CPU}
plugins:
  timer: {use: cli_plugins.py:Timer}
"""
PLUGINS = """\
from hookloop import ConfigError, hookimpl

class Timer:
    @hookimpl(wrapper=True)
    def compute_loss(self):
        return (yield)

class Fails:
    @hookimpl
    def on_step_end(self):
        return 1 / 0

class Refuses:
    @hookimpl
    def on_train_start(self):
        raise ConfigError("no key. Set one.")
"""


@pytest.fixture(autouse=True)
def _project():
    Path("c.yaml").write_text(CONFIG)
    Path("cli_plugins.py").write_text(PLUGINS)
    Path("acme.py").write_text("def greet(argv):\n    print('hello', *argv)\n    return 3\n")
    info = Path("acme-1.0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: acme\nVersion: 1.0\nSummary: Hi.\n"
    )
    (info / "entry_points.txt").write_text(
        "[hookloop]\ngreeter = acme:Greeter\n"
        "[hookloop.commands]\ngreet = acme:greet\ncheck = acme:greet\n"
    )


def process(*arguments, **keywords):
    path = [str(Path.cwd()), str(support.ROOT / "tests"), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    keywords = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **keywords}
    return subprocess.run(arguments, env=environment, text=True, **keywords)


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns (exit code, stdout, stderr)."""

    def command(*arguments):
        try:
            code = main(arguments)
        except SystemExit as error:
            code = error.code
        return code, *capsys.readouterr()

    return command


def test_train_takes_overrides(command):
    assert command("train", "c.yaml", "train.steps=3", "run.dir=out")[0] == 0
    assert support.rows("out")[-1]["step"] == 3


def test_check_prints_a_config_that_checks_to_itself_and_the_order_of_hooks(command):
    code, out, _ = command("check", "c.yaml", "optimizer.lr=3e-4")
    assert code == 0
    resolved = yaml.safe_load(out)
    assert (resolved["optimizer"]["lr"], resolved["task"]["samples"]) == (0.0003, 20)
    assert "#   compute_loss: timer (wraps), task\n" in out
    assert "#   backward: core\n" in out
    assert not Path("runs").exists()
    Path("again.yaml").write_text(out)
    assert command("check", "again.yaml") == (0, out, "")


@pytest.mark.parametrize("name", ["train", "check"])
def test_mistakes_exit_2_with_no_traceback(command, name):
    Path("c.yaml").write_text(CONFIG.replace("batch_size", "bacth_size"))
    assert command(name, "c.yaml", "train.steps=2.5") == (
        2,
        "",
        "c.yaml:2: train: unknown option 'bacth_size'. Did you mean 'batch_size'?\n"
        "command line: train.steps: expected a whole number, not 2.5. Round it.\n",
    )
    assert not Path("runs").exists()


def test_a_plugins_config_error_exits_2_too(command):
    code, _, err = command("train", "c.yaml", "plugins.p.use=cli_plugins.py:Refuses")
    assert code == 2
    assert err.endswith("no key. Set one.\nRaised by plugin 'p' in on_train_start.\n")


def test_an_exception_in_a_hook_exits_1_with_an_ordinary_traceback():
    script = Path(sys.executable).with_name("hookloop")
    done = process(script, "train", "c.yaml", "plugins.p.use=cli_plugins.py:Fails")
    assert done.returncode == 1
    assert 'cli_plugins.py", line 11, in on_step_end\n    return 1 / 0\n' in done.stderr
    assert done.stderr.endswith("division by zero\nRaised by plugin 'p' in on_step_end.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "usage: hookloop"),
        (("trian",), "Did you mean 'train'?"),
        (("train",), "CONFIG"),
        (("train", "d.yaml"), "cannot read d.yaml: No such file or directory. Did you mean"),
        (("train", "c.yaml", "steps"), "Write it like train.steps=50"),
        (("hooks", "on_step_ned"), "Did you mean 'on_step_end'?"),
    ],
)
def test_bad_usage_exits_2(command, arguments, message):
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert message in err


def test_hooks_lists_every_hook_or_describes_one(command):
    listing = command("hooks")[1]
    assert all(f"\n{name}(run" in listing for name in support.EVENTS)
    assert "`phase` is" not in listing
    assert "`phase` is" in command("hooks", "on_error")[1]


def test_a_plugin_adds_a_subcommand_but_replaces_none(command):
    assert command("greet", "--help", "you") == (3, "hello --help you\n", "")
    assert "hello" not in command("check", "c.yaml")[1]


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--help", "greet From acme 1.0."),
        ("--help", "replay Run a step that failed again"),
        ("--version", f"hookloop {hookloop.__version__}"),
        ("plugins", "greeter acme 1.0 Hi."),
        ("hooks", "compute_loss(run, model, batch, update)"),
        ("train --help", "KEY=VALUE"),
    ],
)
def test_listings_import_neither_torch_nor_a_plugin(argument, words):
    done = process(sys.executable, "-v", "-m", "hookloop", *argument.split())
    assert done.returncode == 0
    assert words in " ".join(done.stdout.split())
    assert "import 'argparse'" in done.stderr
    assert "import 'torch'" not in done.stderr
    assert "import 'acme'" not in done.stderr


def test_a_closed_pipe_is_no_traceback():
    out, into = os.pipe()
    os.close(out)
    done = process(sys.executable, "-m", "hookloop", "hooks", stdout=into)
    os.close(into)
    assert (done.returncode, done.stderr) == (141, "")
