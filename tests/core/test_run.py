"""`run` is a read-only view, with what plugins need to know and to ask."""

import os
import signal
import threading
from typing import ClassVar

import pytest
import torch

import hookloop
import support
from hookloop import ConfigError, Mean, add_to_loss, hookimpl
from hookloop_checkpoint import Checkpoint
from processes import in_a_process, on_ranks
from support import Regression, plugin

READABLE = [name for name, value in vars(hookloop.Run).items() if isinstance(value, property)]
SAVES = {"plugins": {"checkpoint": {}}}


def test_nothing_but_lr_scale_can_be_set():
    def on_step_end(run):
        for name in {*READABLE, "stop", "brand_new", "_position"} - {"lr_scale"}:
            with pytest.raises(AttributeError, match=f"run.{name} cannot be set"):
                setattr(run, name, 1)
            with pytest.raises(AttributeError, match="read-only"):
                delattr(run, name)
        run.metrics["mine"] = 1.0
        run.lr_scale = 0.5

    run = support.train(None, plugin(on_step_end=on_step_end), steps=3)
    assert (run.step, run.lr_scale, "mine" in run.metrics) == (3, 0.5, False)


def test_a_plugin_that_writes_to_run_ends_the_launch_with_advice():
    def on_step_end(run):
        run.step += 1

    with pytest.raises(ConfigError, match="installed support, upgrade it"):
        support.train(None, plugin(on_step_end=on_step_end), steps=4)


def endings_of(*plugins, launches=1):
    seen = []
    watcher = plugin(
        on_step_end=lambda run: seen.append(run.ending) if run.ending else None,
        on_run_end=lambda run: seen.append((run.ending, run.finished)),
    )
    for _ in range(launches):
        try:
            support.train(None, *plugins, watcher, steps=2, sections=SAVES)
        except (ZeroDivisionError, SystemExit):
            continue
    return seen


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize(
    ("hooks", "expected"),
    [
        ({"on_step_end": lambda run: run.stop("enough")}, ("stopped", True)),
        ({"on_step_end": lambda run: run.pause("later")}, ("paused", False)),
        ({"on_step_end": terminate}, ("signalled", False)),
        ({"on_run_start": terminate}, ("signalled", False)),
        ({"on_step_end": lambda: 1 / 0}, ("failed", False)),
        ({"on_run_start": lambda: 1 / 0}, ("failed", False)),
    ],
)
def test_on_run_end_learns_why_the_launch_ended(hooks, expected):
    assert in_a_process(lambda: endings_of(plugin(**hooks))).value == [expected]


def test_a_finished_run_and_an_evaluation_have_endings_of_their_own():
    seen = endings_of(launches=2)
    state = {"model": Regression().build_model().state_dict()}
    watcher = plugin(on_run_end=lambda run: seen.append((run.ending, run.finished)))
    hookloop.evaluate({"train": {"steps": 1}}, state, task=Regression(), plugins=[watcher])
    assert seen == [("finished", True), ("already_finished", True), ("evaluated", False)]


class NeedsCheckpoint:
    required_plugins: ClassVar = (Checkpoint,)

    @hookimpl
    def on_run_start(self, run):
        self.found = run.find_plugin(Checkpoint), run.find_plugin(dict)


def test_a_plugin_is_found_by_its_class_under_any_name():
    needy = NeedsCheckpoint()
    sections = {"plugins": {"store": {"use": "checkpoint"}}}
    run = support.train(None, needy, steps=1, sections=sections)
    assert needy.found == (run.plugins["store"], None)


def test_a_missing_plugin_is_named_with_its_declaration():
    with pytest.raises(ConfigError, match=r"needs the plugin Checkpoint\. Add `checkpoint:`"):
        support.train(None, NeedsCheckpoint(), steps=1)
    wrong = type("Wrong", (NeedsCheckpoint,), {"required_plugins": ("checkpoint",)})
    with pytest.raises(ConfigError, match="must list classes"):
        support.train(None, wrong(), steps=1)


@pytest.mark.parametrize(
    "form", [lambda loss: loss, lambda loss: Mean(loss, 4), lambda loss: {"loss": Mean(loss, 4)}]
)
def test_a_term_added_to_any_form_of_loss_trains_as_the_sum_does(form):
    def penalty(model):
        return model[0].weight.square().sum()

    def plain(model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    def wrapper(model):
        return add_to_loss((yield), penalty(model), "penalty")

    summed = support.scored_by(lambda model, batch: plain(model, batch) + penalty(model))
    expected = support.train(summed, steps=3)
    task = support.scored_by(lambda model, batch: form(plain(model, batch)))
    run = support.train(task, plugin(compute_loss=wrapper), steps=3)
    assert torch.equal(support.weights(run), support.weights(expected))
    assert run.metrics["val/penalty"] == pytest.approx(penalty(run.model).item())


def test_add_to_loss_keeps_the_form_and_refuses_a_name_that_is_taken():
    one, two = torch.tensor(1.0), torch.tensor(2.0)
    assert add_to_loss(one, two) == 3
    assert add_to_loss({"loss": one, "other": 5}, two) == {"loss": 3, "other": 5}
    with pytest.raises(ValueError, match="'loss' already"):
        add_to_loss(one, two, "loss")

    def penalised():
        return add_to_loss((yield), two)

    with pytest.raises(TypeError, match="compute_loss returned None"):  # Only training needs one.
        support.train(support.scored_by(lambda: None), plugin(compute_loss=penalised), steps=1)


def use_collectives():
    found = []

    def on_step_end(run):
        mine = torch.tensor([run.rank, 10.0])
        found.extend([run.all_reduce(run.rank + 1), run.all_reduce(mine).tolist(), mine.tolist()])
        found.extend([run.all_reduce(mine, "max").tolist(), run.all_reduce(-run.rank, "min")])
        found.append(str(run.all_reduce(float("nan") if run.rank else 1.0, "max")))
        found.extend([run.all_gather({run.rank}), run.broadcast(mine, run.world_size - 1).tolist()])

    support.train(None, plugin(on_step_end=on_step_end), steps=1)
    return found


def test_collectives_work_on_one_rank_and_on_several():
    assert use_collectives() == [1, [0, 10], [0, 10], [0, 10], 0, "1.0", [{0}], [0, 10]]
    for rank, found in enumerate(on_ranks(2, use_collectives)):
        assert found == [3, [1, 20], [rank, 10], [1, 10], -1, "nan", [{0}, {1}], [1, 10]]


def reduce_nans_and_booleans():
    found = []

    def on_step_end(run):
        mine = torch.full((3,), float(run.rank))
        mine[run.rank] = torch.nan
        found.extend(str(run.all_reduce(mine, op).tolist()) for op in ("min", "max"))
        found.append(run.all_reduce(torch.tensor([True, run.rank == 0, False])).tolist())

    support.train(None, plugin(on_step_end=on_step_end), steps=1)
    return found


def test_all_reduce_keeps_any_ranks_nan_and_counts_booleans():
    expected = ["[nan, nan, 0.0]", "[nan, nan, 1.0]", [2, 1, 0]]
    assert on_ranks(2, reduce_nans_and_booleans) == [expected, expected]


@pytest.mark.parametrize("hook", ["on_batch_start", "on_eval_batch_end", "on_checkpoint_saved"])
def test_a_collective_raises_where_ranks_may_not_all_arrive(hook):
    with pytest.raises(RuntimeError, match=f"could hang in {hook}"):
        support.train(
            None, plugin(**{hook: lambda run: run.all_gather(1)}), steps=1, sections=SAVES
        )


def test_a_collective_raises_inside_a_hook_that_a_batch_fired():
    fires = plugin(on_batch_end=lambda run: run.hook.on_epoch_end())
    with pytest.raises(RuntimeError, match="could hang in on_batch_end"):
        support.train(None, fires, plugin(on_epoch_end=lambda run: run.broadcast(1)), steps=1)


def test_a_collective_raises_after_a_failure_and_in_a_thread():
    messages = []

    def attempt(run):
        try:
            run.all_reduce(1)
        except RuntimeError as error:
            messages.append(str(error))

    def on_step_end(run):
        (thread := threading.Thread(target=attempt, args=[run])).start()
        thread.join()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        support.train(None, plugin(on_step_end=on_step_end, on_run_end=attempt), steps=1)
    assert ["another thread" in messages[0], "after a failure" in messages[1]] == [True, True]


def test_a_sandbox_repeats_a_forward_pass_bit_for_bit():
    kept = {}

    def compute_loss(run, model, batch):
        result = yield
        if run.step == 2 and run.split == "train":
            weights = {name: value.clone() for name, value in model.state_dict().items()}
            kept.update(batch=batch, seed=run.batch_seed, weights=weights, loss=result.item())
        return result

    task, options = Regression(dropout=0.5), {"steps": 3, "precision": "bf16", "device": "cpu"}
    support.train(task, plugin(compute_loss=compute_loss), **options)
    recorder, events = support.event_recorder()
    with hookloop.sandbox({"train": options}, task=task, plugins=[recorder]) as box:
        box.run.model.load_state_dict(kept["weights"])
        box.seek(step=2, epoch=1, rank=3)
        loss = box.compute_loss(kept["batch"], seed=kept["seed"])["loss"]
        assert (box.run.step, box.run.epoch, box.run.rank) == (2, 1, 3)
    assert (loss.value.item(), loss.weight) == (kept["loss"], 4)
    assert [name for name, _ in events] == ["on_run_start", "on_train_start", "on_run_end"]
    assert not box.run.dir.exists()
