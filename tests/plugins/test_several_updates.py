"""The plugins in a job whose steps make several updates."""

import json
from pathlib import Path

import attrs
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import hookloop
from algorithms import BATCH, Gan, TwoPasses
from hookloop import hookimpl
from hookloop._cli.main import main
from hookloop.testing import check_plugin
from hookloop_debug import replay
from support import plugin, rows, train, weights


def run_with(plugins, task=None, *others, steps=10, **options):
    sections = {"plugins": plugins}
    return train(
        task or Gan(), *others, sections=sections, steps=steps, batch_size=BATCH, **options
    )


def records(name):
    return [json.loads(line) for line in Path("runs/run", name).read_text().splitlines()]


def test_progress_shows_each_updates_loss(capsys):
    last = rows(run_with({"progress": {"line_seconds": 0}}))[-1]
    line = capsys.readouterr().out.splitlines()[-2].split(" | ")
    shown = [field.rsplit(" ", 1) for field in line[2:4]]
    assert [name for name, _ in shown] == ["critic loss", "generator loss"]
    expected = [last["train/critic/loss"], last["train/generator/loss"]]
    assert [float(value) for _, value in shown] == pytest.approx(expected, rel=1e-3)
    assert not any("/loss" in field for field in line)


def test_ema_averages_one_part():
    seen = []
    note = plugin(on_step_end=lambda run: seen.append(weights(run.model.generator)))
    run = run_with({"ema": {"decay": 1, "include": ["generator"]}, "checkpoint": {}}, Gan(), note)
    assert main(["export", "runs/run", "--weights", "ema", "-o", "ema.safetensors"]) == 0
    model = Gan().build_model()
    model.load_state_dict(load_file("ema.safetensors"))
    torch.testing.assert_close(weights(model.generator), torch.stack(seen).mean(0))
    assert torch.equal(weights(model.critic), weights(run.model.critic))


def test_ema_refuses_a_part_that_the_model_lacks():
    with pytest.raises(hookloop.ConfigError, match="Did you mean 'generator'"):
        run_with({"ema": {"include": ["generater"]}})


@pytest.mark.parametrize("counter", ["flops", "tokens"])
def test_throughput_counts_samples_once_and_the_flops_of_every_update(counter):
    count = plugin(on_batch_start=lambda run: run.count(counter, 1000))
    row = rows(run_with({"throughput": {}}, TwoPasses(), count, steps=5))[-1]
    steps_a_second = row["perf/steps_per_sec"]
    assert row["perf/samples_per_sec"] == pytest.approx(BATCH * steps_a_second)
    if counter == "flops":
        assert row["perf/tflops_per_sec"] * 1e12 == pytest.approx(2000 * steps_a_second)
    else:
        assert row["perf/tokens_per_sec"] == pytest.approx(1000 * steps_a_second)
        assert "perf/tflops_per_sec" not in row


def test_tensorboard_records_each_updates_layers_even_off_the_interval():
    norms = {}

    def note(run, update):
        if update == "generator":
            layer = run.model.generator[1][0]
            norms[run.step + 1] = torch.cat([p.grad.flatten() for p in layer.parameters()]).norm()

    options = {"gradients_every": 4, "sensitivity_steps": 10}
    run_with({"tensorboard": options}, Gan(), plugin(on_gradients=note))
    read = EventAccumulator("runs/run/tensorboard").Reload().Scalars
    assert [each.step for each in read("gradients/critic/critic.0")] == [4, 8]
    recorded = {each.step: each.value for each in read("gradients/generator/generator.1.0")}
    assert recorded == pytest.approx({5: norms[5].item(), 10: norms[10].item()})
    [score] = read("sensitivity/generator/generator.1.0")
    assert score.value == pytest.approx((norms[5] + norms[10]).item() / 2)


def test_debug_describes_each_updates_own_parameters():
    run_with({"debug": {"gradient_steps": 1, "gradients_every": 8}})
    reports = records("debug/gradients.jsonl")
    made = [(each["step"], each["update"]) for each in reports]
    assert made == [(1, "critic"), (5, "generator"), (8, "critic"), (10, "generator")]
    assert all(each["with_gradient"] == 4 and not each["without_gradient"] for each in reports)


@attrs.define
class Levels(Gan):
    """The generator's loss is 100 and the critic's 1, but for step 30, where that is 50."""

    @hookimpl
    def train_step(self, run):
        run.update("critic")
        run.update("generator")

    @hookimpl
    def compute_loss(self, run, model, update):
        level = 100 if update == "generator" else 50 if run.step == 29 else 1
        return level + 0 * sum(p.sum() for p in model[update].parameters())


def test_a_spike_is_judged_by_its_own_updates_window_across_a_resume():
    plugins = {"debug": {"skip_spikes": True}, "checkpoint": {}}
    pause = plugin(on_step_end=lambda run: run.step == 25 and run.pause("a break"))
    for _ in range(2):
        run = run_with(plugins, Levels(), pause, steps=32)
    [spike] = records("debug/spikes.jsonl")
    assert (spike["step"], spike["update"], spike["loss"]["median"]) == (30, "critic", 1)
    assert run.step == 32


@attrs.define
class BrokenGenerator(Gan):
    @hookimpl
    def compute_loss(self, model, batch, update):
        loss = super().compute_loss(model, batch, update)
        # The critic's update drops this gradient, which is infinite for the generator alone.
        return loss + (0 * model.generator(batch[1]).sum()).sqrt()


def test_replay_names_the_update_and_repeats_it(capsys):
    with pytest.raises(FloatingPointError, match="step 5, update 'generator'"):
        run_with({"debug": {}}, BrokenGenerator(), micro_batch_size=5)
    findings = replay("runs/run", task=BrokenGenerator())
    printed = capsys.readouterr().out
    assert "Replaying step 5, update 'generator' from" in printed
    assert "batch 2 of 2" in printed
    assert "not the gradient of generator." in printed
    assert [each.phase for each in findings] == ["backward"] * 2


def test_check_plugin_takes_such_a_task_and_plugins_on_it():
    check_plugin(Gan, {"dropout": 0.1})
    layers = "plugins.tensorboard={gradients_every: 4, sensitivity_steps: 10}"
    check_plugin(Gan, overrides=[layers, "plugins.debug={}", "plugins.ema.include=[generator]"])
