import logging
import logging.config
import threading
import warnings
from datetime import UTC, datetime
from pathlib import Path

import pytest

import processes
from augmenting import JsonStore
from hookloop.kit import read_warnings
from support import plugin, train

logger = logging.getLogger("hookloop.mine")


def kept(folder="runs/run", fields=("step", "rank", "level", "message")):
    return [tuple(entry[field] for field in fields) for entry in read_warnings(folder)]


def test_a_quiet_run_has_no_file():
    train(None, plugin(on_step_end=lambda: logger.info("news")), steps=1)
    assert not list(Path("runs/run").glob("warnings*"))


def test_they_are_kept_from_before_the_folder_is_taken_and_across_launches():
    began, absent = datetime.now(UTC).replace(microsecond=0), {"absent": {"optional": True}}
    train(None, JsonStore(), steps=1, sections={"plugins": absent})
    late = plugin(on_step_end=lambda run: logging.getLogger("hookloop.late").error("%d!", run.step))
    train(None, JsonStore(), late, steps=2)
    early, later = read_warnings("runs/run")
    assert (early["step"], early["source"]) == (None, "hookloop")
    assert early["message"].startswith("an optional plugin is left out")
    assert (later["step"], later["level"], later["message"]) == (2, "error", "2!")
    assert began <= datetime.fromisoformat(early["time"]) <= datetime.now(UTC)


def test_every_rank_keeps_its_own():
    warn = plugin(on_step_end=lambda run: logger.warning("from %d", run.rank))
    processes.on_ranks(2, lambda: train(None, warn, steps=1).step)
    assert sorted(kept()) == [(1, 0, "warning", "from 0"), (1, 1, "warning", "from 1")]


@pytest.mark.parametrize(
    "silence",
    [
        lambda: logging.getLogger("hookloop").setLevel(logging.CRITICAL),
        lambda: logging.disable(logging.CRITICAL),
        lambda: logging.config.dictConfig({"version": 1}),
        lambda: setattr(logger, "propagate", False),
    ],
)
def test_whatever_the_program_has_silenced_is_kept_and_stays_silent(silence):
    def job():
        silence()
        heard, handler = [], logging.Handler()
        handler.emit = heard.append
        logging.root.addHandler(handler)
        train(None, plugin(on_step_end=lambda: logger.warning("mind")), steps=1)
        return len(heard), logger.isEnabledFor(logging.WARNING) and logger.propagate

    assert processes.on_ranks(1, job) == [(0, False)]
    assert kept() == [(1, 0, "warning", "mind")]


def test_pythons_warnings_are_kept_and_still_shown():
    with pytest.warns(FutureWarning, match="soon"):
        train(None, plugin(on_step_end=lambda: warnings.warn("soon", FutureWarning, 1)), steps=1)
    [(source, message)] = kept(fields=("source", "message"))
    assert (source.partition(":")[0], message) == (__file__, "FutureWarning: soon")


def test_the_exception_that_ends_a_launch_is_kept():
    with pytest.raises(ZeroDivisionError):
        train(None, plugin(on_step_end=lambda: 1 / 0), steps=1)
    [(step, _, level, message)] = kept()
    assert (step, level) == (1, "error")
    assert message.startswith("the launch failed: ZeroDivisionError")
    assert __file__ in message


def test_a_launch_in_another_thread_keeps_its_own():
    def other_launch():
        warn = plugin(on_step_end=lambda: logger.warning("theirs"))
        train(None, warn, steps=1, sections={"run": {"dir": "other"}})

    def start_it():
        thread = threading.Thread(target=other_launch)
        thread.start()
        thread.join()
        logger.warning("ours")

    train(None, plugin(on_step_end=start_it), steps=1)
    for folder, own in (("runs/run", "ours"), ("other", "theirs")):
        assert {"ours", "theirs"} & {text for (text,) in kept(folder, ["message"])} == {own}
