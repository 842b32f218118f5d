"""What the benchmarks count rather than time."""

import io
import itertools
from contextlib import redirect_stdout

import attrs
import pytest
import torch

from processes import in_a_process
from support import ROOT, plugin, weights


@pytest.fixture(autouse=True)
def _benchmarks_on_the_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def test_hookloop_and_the_plain_loop_do_the_same_maths():
    import jobs
    from by_hand import plain_loop
    from by_hookloop import SIX, hookloop_loop

    job = attrs.evolve(jobs.tiny(samples=100), shuffle=False, warm_up=0, timed_steps=20)
    plain_loop(job, by_hand := job.model(), fused=False)
    run = hookloop_loop(job, job.model(), plugins=SIX)
    torch.testing.assert_close(weights(run), weights(by_hand), rtol=0, atol=1e-6)
    assert not torch.allclose(weights(run), weights(job.model()), atol=1e-3)


def test_the_gpu_benchmark_runs_on_the_cpu_and_its_checks_pass():
    import gpu

    def command():
        # The model is traced, but no C++ is generated, which would take minutes.
        with (
            torch.compiler.set_stance(force_backend="eager"),
            redirect_stdout(io.StringIO()) as out,
        ):
            return gpu.main(["--device", "cpu", "--rounds", "1", "--dir", "."]), out.getvalue()

    outcome = in_a_process(command)
    assert outcome.code == 0, outcome.trace
    code, output = outcome.value
    rows = dict(line.strip("| ").split(" | ", 1) for line in output.splitlines() if " | " in line)
    for precision, how in itertools.product(["fp32", "bf16", "fp16"], ["eager", "compiled"]):
        assert rows[f"{precision}, {how}"].endswith("0.0e+00 | passed")
    assert {"fp32, compiled: hookloop, six plugins", "torch.save and fsync"} <= rows.keys()
    assert code == 0


def test_the_gpu_benchmark_notices_a_resume_that_loses_the_optimizers_state(monkeypatch):
    import gpu
    import gpu_checks
    import gpu_loops

    def forgetful(*arguments):
        forget = plugin(on_train_start=lambda run: run.optimizers[0].state.clear())
        return gpu_loops.by_hookloop(*arguments, forget)

    monkeypatch.setattr(gpu_checks, "by_hookloop", forgetful)
    job = gpu_loops.gpt_job(**gpu.SMALL, batch_size=4, warm_up=0, timed_steps=7)
    outcome = gpu_checks.check(job, gpu_loops.Setting(torch.device("cpu"), "fp32", False), ".")
    assert outcome.from_hand < 1e-4
    assert outcome.from_unbroken > gpu_checks.RESUME_LIMIT
    assert not outcome.passed
