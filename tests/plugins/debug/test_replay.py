"""`hookloop replay` on a run from a config: one rank, several, and after a resume."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import hookloop
from hookloop._cli.main import main
from hookloop_debug import Finding, replay
from hookloop_debug._incidents import Incident
from processes import on_ranks, outcomes_on_ranks
from support import ROOT, plugin

INCIDENTS = Path("runs/run/debug/incidents")


def fail(config, *overrides, error=FloatingPointError):
    with pytest.raises(error):
        hookloop.train(config, overrides=overrides)


def kept():
    return sorted(folder.name for folder in INCIDENTS.iterdir())


def sample(index, row):
    return {"row": row, "index": index, "id": f"clip-{index}", "text": f"{100 + index} frames"}


@pytest.mark.parametrize(
    ("fault", "phase", "module", "words"),
    [
        ("forward", "forward", "fault", "forward pass of fault (Fault), by log."),
        ("backward", "backward", "fault", "backward pass of fault (Fault), by SqrtBackward0."),
        ("sample", "batch", None, "in the batch, in its field x"),
        ("raise", "forward", "fault", 'raise ValueError("a marked sample")'),
    ],
)
def test_a_planted_fault_is_traced_to_its_source(config, capsys, fault, phase, module, words):
    error = ValueError if fault == "raise" else FloatingPointError
    fail(config, f"task.fault={fault}", "task.at=[21, 23]", "train.micro_batch_size=4", error=error)
    samples = [sample(21, row=1), sample(23, row=3)]
    assert replay("runs/run") == [Finding(rank=0, phase=phase, module=module, samples=samples)]
    output = capsys.readouterr().out
    assert "Rank 0, batch 2 of 2:" in output
    assert words in output


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("fault", "phase"), [("sample", "batch"), ("raise", "forward")])
def test_a_poisoned_sample_on_rank_1_is_found_in_one_process(config, strategy, fault, phase):
    overrides = [f"task.fault={fault}", f"train.strategy={strategy}"]
    outcomes = outcomes_on_ranks(2, lambda: hookloop.train(config, overrides=overrides).step)
    assert [outcome.code for outcome in outcomes] == [1, 1]
    assert kept() == ["1-step-3"]
    (finding,) = replay("runs/run")
    assert (finding.rank, finding.phase, finding.samples) == (1, phase, [sample(21, row=1)])


def test_under_hsdp_replicas_count_once_in_the_gradients_and_the_kept_weights(config, report):
    def outcome(*spread):
        shutil.rmtree("runs", ignore_errors=True)
        overrides = ["task.fault=sample", "plugins.debug.gradient_steps=2", *spread]
        outcomes_on_ranks(4, lambda: hookloop.train(config, overrides=overrides).step)
        return report("gradients")[0], Incident.find(Path("runs/run"), None).weights()

    whole, sharded = outcome(), outcome("train.strategy=fsdp", "train.shard_ranks=2")
    for key in ("norm", "max_abs", "mean_abs", "largest"):
        assert sharded[0][key] == pytest.approx(whole[0][key], rel=1e-4)
    # Batch norm leaves the first bias a gradient of mere rounding, which Adam magnifies.
    torch.testing.assert_close(sharded[1]["first.0.weight"], whole[1]["first.0.weight"])
    (finding,) = replay("runs/run")
    assert (finding.rank, finding.samples) == (2, [sample(21, row=1)])


def test_a_plugin_with_sharded_state_does_not_cost_the_incident(config, capsys):
    overrides = ["task.fault=sample", "train.strategy=fsdp", "plugins.ema={}"]
    outcomes_on_ranks(2, lambda: hookloop.train(config, overrides=overrides).step)
    (finding,) = replay("runs/run")
    assert (finding.rank, finding.samples) == (1, [sample(21, row=1)])
    assert "note: sharded state is not kept, so these start afresh: ema" in capsys.readouterr().out


def test_a_rank_that_fails_to_load_data_leaves_no_incident_on_the_others(config):
    def fetch_batch(run):
        if (run.rank, run.step) == (1, 2):
            raise OSError("no such clip")
        return (yield)

    plugins = [plugin(fetch_batch=fetch_batch)]
    outcomes = outcomes_on_ranks(2, lambda: hookloop.train(config, plugins=plugins).step)
    assert all("no such clip" in outcome.trace for outcome in outcomes)
    assert not INCIDENTS.exists()


def test_shards_are_reported_as_whole_gradients_and_each_rank_names_its_samples(config, report):
    def reports(strategy):
        options = "plugins.debug={spike_threshold: 0.001, gradient_steps: 30}"
        overrides = [options, "train.steps=30", f"train.strategy={strategy}"]
        on_ranks(2, lambda: hookloop.train(config, overrides=overrides).step)
        return report("gradients")

    whole, sharded = reports("ddp")[0], reports("fsdp")[0]
    for key in ("norm", "max_abs", "mean_abs", "largest"):
        assert sharded[key] == pytest.approx(whole[key], rel=1e-4)
    first, second = report("spikes")[0], report("spikes-rank-1")[0]
    start = (first["step"] - 1) * 8 % 48
    assert first["indices"] + second["indices"] == list(range(start, start + 8))


def test_after_a_resume_and_without_touching_the_run(config):
    overrides = ["plugins.checkpoint={every: 2}", "task.fault=backward", "task.at=[37]"]
    fail(config, *overrides)
    fail(config, *overrides)
    assert kept() == ["1-step-5", "2-step-5"]

    def files():
        return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}

    before = files()
    assert before[INCIDENTS / "1-step-5/weights.safetensors"]
    found = Finding(rank=0, phase="backward", module="fault", samples=[sample(37, row=5)])
    assert replay("runs/run") == replay(INCIDENTS / "1-step-5") == [found]
    assert files() == before


def test_skipped_steps_are_kept_up_to_a_limit_and_the_fatal_one_always(config):
    poisoned = "task.at=[1, 17, 33, 41]"  # steps 1, 3, 5 and 6
    options = "plugins.debug.keep_incidents=2", "train.skip_nonfinite=1"
    fail(config, "task.fault=backward", poisoned, *options)
    assert kept() == ["2-step-3", "3-step-6"]
    assert replay("runs/run")[0].samples == [sample(41, row=1)]
    assert replay("runs/run", step=3)[0].samples == [sample(17, row=1)]


def test_keeping_can_be_switched_off(config):
    fail(config, "task.fault=forward", "plugins.debug.keep_incidents=0")
    assert not INCIDENTS.exists()


def test_the_exit_code_says_whether_it_failed_again(config, capsys):
    fail(config, "task.fault=forward")
    assert main(["replay", "runs/run"]) == 0
    assert main(["replay", "runs/run", "task.fault=none"]) == 1
    assert "The step did not fail again" in capsys.readouterr().out
    assert main(["replay", "runs/run", "task.fault=raise"]) == 2
    assert "it raises ValueError: a marked sample, which the run did not" in capsys.readouterr().err


def edit_facts(change):
    path = INCIDENTS / "1-step-3/rank-0.json"
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, ["nowhere"], "nowhere is no folder"),
        (None, ["runs"], "runs has no incident"),
        (None, ["runs"], "not for a failure in loading data, in on_step_start or in an evaluation"),
        (None, ["runs/run", "--step", "9"], "no incident at step 9. Choose from: 3."),
        (lambda: edit_facts(lambda facts: facts | {"format": 2}), [], "newer hookloop-debug"),
        (lambda: edit_facts(lambda facts: {"format": 1}), [], "cannot read"),
        (lambda: (INCIDENTS / "1-step-3/weights.safetensors").write_text("x"), [], "cannot read"),
        (lambda: (INCIDENTS / "1-step-3/rank-0.safetensors").unlink(), [], "cannot read"),
    ],
)
def test_what_cannot_be_replayed_is_a_usage_error(config, capsys, damage, arguments, message):
    fail(config, "task.fault=forward")
    if damage:
        damage()
    assert main(["replay", *(arguments or ["runs/run"])]) == 2
    assert message in capsys.readouterr().err


def test_the_readmes_example_prints_what_it_shows(capsys):
    page = (ROOT / "plugins/debug/README.md").read_text()
    for name, code in re.findall(r"^```\w+\n(?=# (\S+)\n)(.*?)^```", page, re.M | re.S):
        Path(name).write_text(code)
    with pytest.raises(FloatingPointError):
        main(["train", "norms.yaml"])
    assert main(["replay", "runs/norms"]) == 0
    _, verdict = capsys.readouterr().out.replace(f"{Path.cwd()}/", "").split("\n\n")
    assert f"\n\n{verdict}```" in page
