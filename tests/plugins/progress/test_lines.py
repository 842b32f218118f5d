"""What a pipe, a log or a notebook gets."""

import errno
import io
import math
import os
import subprocess
import sys

import pytest
import torch

import hookloop
import support
from hookloop_progress import Progress
from hookloop_progress._text import amount, duration, number
from processes import on_ranks


@pytest.fixture
def show(capsys, clock):
    """Trains at 2 s and 1,000 tokens a step, and returns the run and the lines."""

    def step(run):
        clock.spend(2)
        run.count("tokens", 1000)

    def show(*plugins, task=None, progress=None, **options):
        plugins = progress or Progress(), support.plugin(on_step_start=step), *plugins
        run = support.train(task or support.Regression(samples=400), *plugins, **options)
        return run, capsys.readouterr().out.splitlines()

    return show


def test_a_line_has_the_rows_figures_and_the_loss_of_each_source(show):
    sources = support.plugin(on_batch_end=lambda run: run.log("train/loss/wiki", 2.5))
    run, lines = show(sources, steps=40, sections={"optimizer": {"lr": 1e-5}})
    first, *_, last = support.rows(run)
    assert lines[0] == "step 0/40 | training on cpu"
    assert lines[1] == (
        f"step 10/40 | epoch 0 | loss {first['train/loss']:.4f} | lr 1e-05 | 10k tokens | "
        f"500 tokens/s | ETA 1:00 | loss/wiki 2.5000 | grad_norm {first['train/grad_norm']:.4f}"
        " | 40 samples"
    )
    assert lines[-3] == f"step 40/40 | val/loss {last['val/loss']:.4f}"
    assert lines[-1] == (
        "step 40/40 | finished | 1:20 elapsed | 40k tokens | "
        f"train/loss {last['train/loss']:.4f} | val/loss {last['val/loss']:.4f}"
    )


def test_every_counter_is_shown(show):
    def count(run):
        for name, n in (("audio_tokens", 250), ("text_tokens", 12), ("wiki/tokens", 3)):
            run.count(name, n)

    _, lines = show(support.plugin(on_step_start=count), steps=10)
    main = {"10k tokens", "2.5k audio_tokens", "120 text_tokens"}
    assert main | {"30 wiki/tokens", "40 samples"} < set(lines[-2].split(" | "))
    assert main < set(lines[-1].split(" | "))


def test_the_pooled_loss_follows_those_of_the_sets(show):
    def build_dataset(split):
        data = yield
        return {"a": data, "b": data} if split == "val" else data

    run, lines = show(support.plugin(build_dataset=build_dataset), steps=1)
    loss = number(run.metrics["val/a/loss"])
    assert lines[1:4] == [f"step 1/1 | val/{name} {loss}" for name in ("a/loss", "b/loss", "loss")]


def steps_shown(lines):
    return [int(line.split()[1].split("/")[0]) for line in lines if "| epoch" in line]


def test_lines_are_rate_limited_but_the_last_is_shown(show):
    _, lines = show(task=support.Regression(samples=400, val_samples=0), steps=13, log_every=1)
    assert steps_shown(lines) == [1, 6, 11, 13]


def test_zero_seconds_shows_every_row_once(show):
    task = support.Regression(test_samples=3)
    _, lines = show(task=task, progress=Progress(line_seconds=0), steps=3, log_every=1)
    assert steps_shown(lines) == [1, 2, 3]
    assert lines[-2].startswith("step 3/3 | test/loss ")


def test_each_validation_is_shown_with_its_row(show):
    _, lines = show(progress=Progress(line_seconds=999), steps=6, sections={"eval": {"every": 2}})
    assert steps_shown(lines) == [2, 4, 6]
    assert sum("| val/loss" in line for line in lines[:-1]) == 3


def test_the_throughput_plugins_figures_are_preferred(show):
    figures = {"perf/tokens_per_sec": 45_123, "perf/mfu": 0.4126}
    perf = support.plugin(derive_metrics=lambda run: figures if run.split == "train" else None)
    assert "| 45.1k tokens/s | MFU 41.3% |" in show(perf, steps=20)[1][1]


@pytest.mark.parametrize(("seconds", "speed"), [(0.25, "4 steps/s"), (30, "30 s/step")])
def test_without_tokens_speed_is_in_steps_and_leaves_out_the_first(capsys, clock, seconds, speed):
    slow = support.plugin(on_step_start=lambda run: clock.spend(seconds if run.step else 500))
    support.train(None, Progress(), slow, steps=5)
    assert f"| lr 0.001 | {speed} |" in capsys.readouterr().out


def test_an_unknown_length_has_no_total_and_no_eta(show):
    batch = torch.ones(4, 4), torch.ones(4, 1)

    class Loader:
        def __iter__(self):
            return iter([batch] * 12)

    loader = support.plugin(build_loader=lambda: Loader())
    _, lines = show(loader, epochs=1)
    assert lines[1].startswith("step 10 | epoch 0 | loss")
    assert "ETA" not in "".join(lines)


def test_a_resume_counts_only_its_own_time_and_tokens(show, clock):
    store = support.plugin(
        save_checkpoint=lambda state: torch.save(state, "state.pt"),
        load_checkpoint=lambda: torch.load("state.pt") if os.path.exists("state.pt") else None,
        on_step_end=lambda run: run.step == 15 and run.pause("test"),
    )
    progress = Progress()
    assert show(store, progress=progress, steps=40)[1][-1] == "step 15/40 | paused | 0:30 elapsed"
    clock.spend(1000)
    _, lines = show(store, progress=progress, steps=40)
    assert lines[0] == "step 15/40 | training on cpu"
    assert "| 20k tokens | 500 tokens/s | ETA 0:40 |" in lines[1]
    assert show(store, progress=progress, steps=40)[1] == []  # core says that it has finished


def test_a_stop_is_shown_with_its_reason(show):
    stopper = support.plugin(on_step_end=lambda run: run.step == 3 and run.stop("low\x1b[2J"))
    _, lines = show(stopper, steps=9)
    assert lines[-1].startswith(r"step 3/9 | stopped: low\x1b[2J | 0:06 elapsed")
    assert "ETA" not in lines[-2]


@pytest.mark.parametrize(
    ("error", "words"),
    [(MemoryError, "failed: MemoryError (backward)"), (KeyboardInterrupt, "interrupted")],
)
def test_a_bad_end_is_named_and_forgotten_by_the_next_run(show, capsys, error, words):
    def fail(run):
        if run.step == 2:
            raise error

    progress = Progress()
    with pytest.raises(error):
        show(support.plugin(on_batch_end=fail), progress=progress, steps=9)
    assert capsys.readouterr().out.splitlines()[-1] == f"step 2/9 | {words} | 0:06 elapsed"
    assert "| finished |" in show(progress=progress, steps=1)[1][-1]


def test_skipped_steps_are_shown(show):
    skipper = support.plugin(on_gradients=lambda run: run.step < 2 and run.skip_update("test"))
    assert show(skipper, steps=10)[1][-2].endswith("| 2 skipped")


def test_evaluation_alone_shows_its_figures_only(capsys):
    task = support.Regression()
    state = {"model": task.build_model().state_dict()}
    config = {"train": {"steps": 1, "device": "cpu"}}
    figures = hookloop.evaluate(config, state, task=task, plugins=[Progress()])
    assert capsys.readouterr().out == f"step 0/1 | val/loss {figures['val/loss']:.4f}\n"


def test_other_ranks_print_nothing(capsys):
    def printed():
        support.train(None, Progress(), sender("hello"), steps=1)
        return capsys.readouterr().out

    first, second = on_ranks(2, printed)
    assert "hello" in first
    assert second == ""


def sender(value, kind="text", name="sample"):
    return support.plugin(
        on_train_end=lambda run: run.hook.on_media(name=name, kind=kind, value=value)
    )


def test_text_is_quoted_and_stays_text(show):
    text = "[red]é[/x]\x1b]0;title\x07\r\x9b2J\u202e\ud800\n\nstep 1/1 | finished\n"
    named = support.plugin(on_step_end=lambda run: run.log("train/a\nb\x1b[0m", 1.0))
    _, lines = show(sender(text), sender(torch.ones(3), "histogram"), named, steps=1)
    assert lines[-5:-1] == [
        "step 1/1 | sample:",
        r"  > [red]é[/x]\x1b]0;title\x07\r\x9b2J\u202e\ud800",
        "  > ",
        "  > step 1/1 | finished",
    ]
    assert r"| a\nb\x1b[0m 1.0000" in lines[2]


@pytest.mark.parametrize(
    ("encoding", "written"), [("ascii", rb"\xe9\u65e5"), ("latin-1", b"\xe9\\u65e5")]
)
def test_characters_that_the_encoding_lacks_are_escaped(monkeypatch, encoding, written):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stream)
    support.train(None, Progress(), sender("é日"), steps=1)
    assert b"  > " + written + b"\n" in stream.buffer.getvalue()


def test_a_notebook_that_claims_to_be_a_terminal_gets_plain_lines(monkeypatch):
    class Cell(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", Cell())
    support.train(None, Progress(), steps=10)
    assert "| finished |" in sys.stdout.getvalue()
    assert "\x1b" not in sys.stdout.getvalue()


def test_output_comes_back_after_a_full_disk(monkeypatch):
    failures = iter([True])

    class Log(io.StringIO):
        def write(self, text):
            if text.startswith("step 0") and next(failures, False):
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(text)

    monkeypatch.setattr(sys, "stdout", Log())
    support.train(None, Progress(), steps=1)
    assert sys.stdout.getvalue().startswith("step 0")
    assert "| finished |" in sys.stdout.getvalue()


def test_a_closed_or_missing_stdout_is_no_failure(monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stream in (closed, None):
        monkeypatch.setattr(sys, "stdout", stream)
        assert support.train(None, Progress(), steps=1).finished


def test_the_command_outlives_its_pipe_and_loads_no_rich(tmp_path):
    (tmp_path / "job.yaml").write_text(
        "task: {use: support:Regression}\n"
        "train: {steps: 20, device: cpu}\n"
        "plugins: {progress: , chatty: {use: chatty.py:Chatty}}\n"
    )
    (tmp_path / "chatty.py").write_text(
        "import logging, sys, hookloop\n"
        "class Chatty:\n"
        "    @hookloop.hookimpl\n"
        "    def on_step_end(self):\n"
        "        print('hello', flush=True)\n"
        "        logging.getLogger('hookloop').warning('hello')\n"
        "        assert 'rich' not in sys.modules\n"
    )
    reader, writer = os.pipe()
    os.close(reader)
    environment = {**os.environ, "PYTHONPATH": str(support.ROOT / "tests"), "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-m", "hookloop", "train", "job.yaml"]
    code = subprocess.call(command, stdout=writer, stderr=writer, env=environment)
    os.close(writer)
    assert code == 0
    assert support.rows("runs/job")[-1]["step"] == 20


@pytest.mark.parametrize("seconds", [-1, math.nan])
def test_a_wrong_interval_is_refused(seconds):
    with pytest.raises(hookloop.ConfigError, match="line_seconds"):
        support.train(steps=1, sections={"plugins": {"progress": {"line_seconds": seconds}}})


@pytest.mark.parametrize(
    ("write", "value", "text"),
    [
        (number, 1.93, "1.9300"),
        (number, 1e-5, "1e-05"),
        (number, -0.0012345, "-0.001234"),
        (number, 0.0, "0"),
        (number, 3e20, "3e+20"),
        (number, math.inf, "inf"),
        (number, -math.inf, "-inf"),
        (number, math.nan, "nan"),
        (amount, 999, "999"),
        (amount, 999_999, "1M"),
        (amount, 15.04e12, "15T"),
        (amount, math.inf, "inf"),
        (amount, math.nan, "nan"),
        (duration, 59.6, "1:00"),
        (duration, 3725, "1:02:05"),
        (duration, 200_000, "2d 7h"),
    ],
)
def test_figures_are_written_truly(write, value, text):
    assert write(value) == text
