"""Real processes for tests. They are forked, which spares each one the import of torch."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import torch._dynamo  # the first optimizer imports this, which takes seconds: do it once
import torch.distributed.fsdp  # noqa: F401

from hookloop.testing import stand_in_device
from hookloop.testing._processes import free_port as free_port
from hookloop.testing._processes import in_processes, rank_environments
from hookloop.testing._processes import values_of as values_of

PATIENCE = 120


def _reset_signals():
    """Gives a child the signals of a job that was started from a terminal.

    An ignored or blocked signal is inherited: `nohup` ignores SIGHUP, and a script's `&` ignores
    SIGINT and SIGQUIT. The test runner itself keeps what it was given.
    """
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)


def in_environments(environments, function):
    def child():
        _reset_signals()
        return function()

    outcomes = in_processes(child, environments, PATIENCE, "fork")
    assert all(outcome.code is not None for outcome in outcomes), "a process hangs"
    return outcomes


def in_a_process(function):
    return in_environments([{}], function)[0]


def outcomes_on_ranks(count, function):
    """Calls `function` in `count` processes that have the environment of torchrun's ranks."""
    return in_environments(rank_environments(count), function)


def on_ranks(count, function):
    """The kit's, but forked on any machine, as these tests' functions are closures."""
    return values_of(outcomes_on_ranks(count, function))


def on_stand_in(function, like="cuda", ranks=1):
    """What `function(waits)` returns on each rank, in processes that have the stand-in device."""
    return on_ranks(ranks, lambda: function(stand_in_device(like)))


def start(*command):
    """In a process group of its own, where Python can import the tests' tasks."""
    paths = [str(Path(__file__).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return subprocess.Popen(
        list(map(str, command)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=_reset_signals,
    )


def start_python(*arguments):
    return start(sys.executable, *arguments)


def finish(process):
    with process:
        try:
            output, _ = process.communicate(timeout=2 * PATIENCE)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def hookloop_command(*arguments):
    return finish(start_python("-m", "hookloop", *arguments))
