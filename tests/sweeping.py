"""A task whose scores are known in advance, and quick processes for the sweep's tests."""

import csv
import gc
import json
import math
import os
import signal
import stat
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

import attrs

from hookloop import hookimpl
from hookloop._cli.main import main
from hookloop.testing import TinyTask
from processes import PATIENCE, _reset_signals

JOB = """
task: {use: sweeping:Bowl}
train: {steps: 6, batch_size: 4, device: cpu}
eval: {every: 2}
"""


@attrs.define
class Bowl(TinyTask):
    """Logs `val/bowl`, which is (x - 1)**2 + seed / 10 + 1 / step, and each launch's first step."""

    x: float = 0.0
    n: int = 0
    label: str = ""

    def __attrs_post_init__(self):
        if self.n == 13:
            raise ValueError("13 will not do.")

    @hookimpl
    def on_train_start(self, run):
        with open("launches.jsonl", "a") as file:
            print(json.dumps([run.dir.name, run.step]), file=file)

    @hookimpl
    def compute_loss(self, run, model, batch):
        if run.split == "val":
            is_nan = self.label == "nan" or (self.label == "late-nan" and run.step == 6)
            value = (self.x - 1) ** 2 + run.config.run.seed / 10 + 1 / run.step
            run.log("bowl", math.nan if is_nan else value)
        return super().compute_loss(model, batch)

    @hookimpl
    def on_step_end(self, run):
        """Acts once on a file such as `x=2.0@3`, which holds a Python statement."""
        order = Path(f"x={self.x}@{run.step}")
        if order.exists():
            statement = order.read_text()
            order.unlink()
            exec(statement, globals(), {"run": run})


def signal_the_sweep(number):
    """From a trial, which then waits until it has been signalled itself, as it should be."""
    arrived, expected = [], signal.SIGTERM if number == signal.SIGKILL else number
    handler = signal.signal(expected, lambda *_: arrived.append(True))
    os.kill(os.getppid(), number)
    for _ in range(PATIENCE * 100):
        if arrived:
            signal.signal(expected, handler)
            return signal.raise_signal(expected)
        time.sleep(0.01)
    raise TimeoutError


def _drop_sockets():
    """As after an exec. A trial that held the sweep's end of a link would not notice its death."""
    null = os.open(os.devnull, os.O_RDWR)
    for number in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(number).st_mode):
                os.dup2(null, number)


class Forked:
    """Stands in for the `Popen` of a trial. It is a real process, less the import of torch."""

    def __init__(self, arguments, environment, log):
        self.returncode, self.pid = None, os.fork()
        if self.pid:
            return
        code = 1
        try:
            gc.freeze()
            os.setsid()
            _reset_signals()
            _drop_sockets()
            os.environ.clear()
            os.environ.update(environment)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(output, 1), os.dup2(output, 2)
            sys.stdout = sys.stderr = os.fdopen(output, "w", buffering=1)
            code = main(arguments)
        except SystemExit as exit:
            code = exit.code
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(code)

    def poll(self):
        if self.returncode is None and (found := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(found[1])
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


def sweep(*arguments, config="job.yaml"):
    return main(["sweep", config, *arguments])


def by_bowl(*arguments):
    return sweep("sweep.metric=val/bowl", "sweep.mode=min", *arguments)


def results(folder="runs/job"):
    with Path(folder, "results.csv").open(newline="") as file:
        return {row["trial"]: row for row in csv.DictReader(file)}


def states(folder="runs/job"):
    return {name: row["state"] for name, row in results(folder).items()}


def launches():
    """The (trial, first step) of each launch since the last call."""
    file = Path("launches.jsonl")
    lines = file.read_text().splitlines() if file.exists() else []
    file.unlink(missing_ok=True)
    return [tuple(json.loads(line)) for line in lines]
