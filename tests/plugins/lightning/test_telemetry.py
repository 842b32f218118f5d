"""The spans of a real Trainer. The clock moves only when told to, so each time is exact."""

import contextlib
import importlib
import pickle
import threading
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import watching
from hookloop import ConfigError
from hookloop_lightning import TelemetryCallback
from watched_lightning import (
    NAMESPACES,
    Line,
    Module,
    fail,
    failing,
    loader,
    pl,
    quiet_surroundings,
    saving_every,
    trainer,
)

RUN = "runs/run"
written = watching.Written()


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    with quiet_surroundings(monkeypatch):
        yield watching.Clock(monkeypatch)


def taking(clock, **seconds):
    return {place: lambda _, each=each: clock.spend(each) for place, each in seconds.items()}


def lengths(name, **which):
    return [(span["end_ns"] - span["start_ns"]) / 1e9 for span in written.spans(name, **which)]


def attribute(name, key, **which):
    return [span["attributes"].get(key) for span in written.spans(name, **which)]


def parents(**which):
    names = {span["id"]: span["name"] for span in written.spans(**which)}
    return {span["name"]: names.get(span["parent"]) for span in written.spans(**which)}


def parts(**which):
    return {part: ns / 1e9 for part, ns in written.summary(**which)["parts_ns"].items() if ns}


@pytest.mark.parametrize("name", NAMESPACES)
def test_each_span_has_its_own_time(name, clock):
    namespace = importlib.import_module(name)

    class Data(namespace.LightningDataModule):
        def prepare_data(self):
            clock.spend(100)

        def setup(self, stage):
            clock.spend(200)

        def train_dataloader(self):
            clock.spend(300)
            return loader()

        def val_dataloader(self):
            return [loader(8), loader(4)]

    steps = {"data": 1, "forward": 2, "backward": 3, "update": 4}
    times = taking(clock, **steps, model=400, optimizers=500, validation=10, gather=20)
    module = type("Module", (Line, namespace.LightningModule), {})(**times)
    callbacks = TelemetryCallback(RUN), saving_every(2, namespace)
    trainer(*callbacks, namespace=namespace, num_sanity_val_steps=1).fit(module, Data())

    assert written.outcomes() == {}
    of_set_up = ["distributed", "dataset", "loader", "model", "parallel", "optimizer"]
    assert parents() == {
        "application": None,
        **{f"{each}_setup": "application" for each in of_set_up},
        **dict.fromkeys(["sanity_check", "training"], "application"),
        **dict.fromkeys(["step", "validation", "checkpoint_save"], "training"),
        **dict.fromkeys(["data_wait", "forward", "backward", "optimizer"], "step"),
        "sanity_check_batch": "sanity_check",
        "validation_batch": "validation",
    }
    assert lengths("dataset_setup") == [100, 200]
    assert attribute("dataset_setup", "hook") == ["Data.prepare_data", "Data.setup"]
    assert sum(lengths("loader_setup")) == 300
    assert (sum(lengths("model_setup")), lengths("optimizer_setup")) == (400, [500])
    phases = [lengths(phase) for phase in ("data_wait", "forward", "backward", "optimizer")]
    assert phases == [[seconds] * 4 for seconds in steps.values()]
    assert attribute("step", "step") == [1, 2, 3, 4]
    assert attribute("step", "samples") == [4, 8, 12, 16]
    assert (lengths("validation"), lengths("validation_batch")) == ([30], [10] * 3)
    assert attribute("validation_batch", "dataloader") == [0, 0, 1]
    assert lengths("checkpoint_save") == [20, 20]
    paths = [str(Path(f"saved/step={step}.ckpt").resolve()) for step in (2, 4)]
    assert attribute("checkpoint_save", "path") == paths
    expected = {"startup": 1520, "steps": 36, "data_wait": 4, "validation": 30, "checkpoint": 40}
    assert parts() == expected
    assert lengths("application") == [clock.ns / 1e9] == [sum(expected.values())]


def test_a_step_holds_its_accumulated_batches_but_no_validation_between_them(clock):
    module = Module(**taking(clock, data=1, forward=2, backward=3, update=4, validation=100))
    job = trainer(TelemetryCallback(RUN), accumulate_grad_batches=3, val_check_interval=2)
    job.fit(module, loader(18), loader(4))
    assert attribute("step", "samples") == [12, 18]
    assert (lengths("forward"), lengths("optimizer")) == ([2] * 5, [4] * 2)
    durations = written.summary()["durations"]["step"]
    assert (durations["max_ns"], durations["min_ns"]) == (22e9, 16e9)
    assert parts() == {"steps": 33, "data_wait": 5, "validation": 200}


def test_in_manual_optimization_a_batch_is_a_step(clock):
    class Gan(Module):
        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.manual_backward(super().training_step(batch, batch_idx))
                optimizer.step()

        def configure_optimizers(self):
            return [Module.configure_optimizers(self) for _ in range(2)]

    for launch, resume in enumerate((None, "saved/step=8.ckpt"), 1):
        module = Gan(**taking(clock, forward=2, backward=3, update=4))
        module.automatic_optimization = False
        job = trainer(TelemetryCallback(RUN), saving_every(8), max_epochs=launch)
        job.fit(module, loader(), ckpt_path=resume)
    assert attribute("step", "step", launch=2) == [5, 6, 7, 8]
    assert attribute("step", "samples", launch=2) == [20, 24, 28, 32]
    totals = [sum(lengths(phase)) for phase in ("forward", "backward", "optimizer")]
    assert totals == [16, 24, 32]


def test_an_epoch_that_is_cut_short_or_has_no_length_adds_no_step(clock):
    class Stream(IterableDataset):
        def __iter__(self):
            for batch in loader():
                clock.spend(1)
                yield batch

    class Impatient(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.current_epoch, batch_idx) == (1, 2) else None

    job = trainer(TelemetryCallback(RUN), max_epochs=3)
    job.fit(Impatient(), DataLoader(Stream(), batch_size=None))
    assert attribute("step", "step") == list(range(1, job.global_step + 1))
    assert attribute("training", "samples") == [4 * job.global_step] == [40]
    assert written.outcomes() == {}
    assert parts().keys() == {"startup", "data_wait"}


def test_samples_that_cannot_be_counted_are_left_out_unless_we_are_told_how():
    batches = [[*batch, torch.zeros(7)] for batch in loader()]
    for count in (None, lambda batch: len(batch[0])):
        job = trainer(TelemetryCallback(RUN, count_samples=count))
        job.fit(Module(), DataLoader(batches, batch_size=None))
    assert attribute("training", "samples") == [None]
    assert attribute("training", "samples", launch=2) == [16]


def test_goodput_spans_a_crash_a_resume_and_a_later_test(clock, capsys):
    def forward(module):
        clock.spend(10)
        if module.global_step == 6 and not module.trainer.ckpt_path:
            fail()

    def launch(**options):
        module = Module(forward=forward, **taking(clock, restore=3, test=1))
        job = trainer(TelemetryCallback(RUN), saving_every(4), max_epochs=2)
        job.fit(module, loader(), **options)
        return job, module

    with failing():
        launch()
    clock.spend(83)
    job, module = launch(ckpt_path="saved/step=4.ckpt")
    clock.spend(1e6)
    job.test(module, loader(), verbose=False)

    assert lengths("checkpoint_load", launch=2) == [3]
    assert attribute("checkpoint_load", "samples", launch=2) == [16]
    assert attribute("step", "step", launch=2) == [5, 6, 7, 8]
    assert attribute("step", "samples", launch=2) == [20, 24, 28, 32]
    assert (lengths("test", launch=3), lengths("test_batch", launch=3)) == ([4], [1] * 4)
    lines = watching.report(capsys)
    assert lines[0] == "runs/run: Goodput 40.0% of 3.33 min, to step 8 in 3 launches."
    assert "Redone after a crash 30.0 s 15.0%" in lines
    assert "Validation and test 4.00 s 2.0%" in lines
    page = Path(RUN, "telemetry/report.html").read_text()
    assert "Steps a second" in page
    assert "Loss, by step" not in page


def test_a_second_model_in_the_folder_does_not_make_the_first_one_wasted(clock, capsys):
    telemetry = TelemetryCallback(RUN)
    for _ in range(2):
        trainer(telemetry).fit(Module(**taking(clock, forward=1)), loader())
        clock.spend(100)
    assert attribute("training", "samples", launch=2) == [16]
    assert "Goodput 100.0% of 8.00 s" in watching.report(capsys)[0]


def test_a_checkpoint_opens_with_the_callback_or_without():
    trainer(saving_every(4)).fit(Module(), loader())
    job = trainer(TelemetryCallback(RUN), saving_every(4), max_epochs=2)
    job.fit(Module(), loader(), ckpt_path="saved/step=4.ckpt")
    assert attribute("step", "step") == [5, 6, 7, 8]
    assert attribute("step", "samples") == [None] * 4
    job = trainer(saving_every(4), max_steps=12)  # a warning would be an error here
    job.fit(Module(), loader(), ckpt_path="saved/step=8.ckpt", weights_only=True)
    assert job.global_step == 12


STEP = {"step", "training"}
FAILURES = {
    "model": {"model_setup"},
    "restore": {"checkpoint_load"},
    "optimizers": {"optimizer_setup"},
    "data": {"data_wait", *STEP},
    "forward": {"forward", *STEP},
    "backward": {"backward", *STEP},
    "update": {"optimizer", *STEP},
    "batch_end": {"training"},
    "validation": {"validation_batch", "validation", "training"},
    "gather": {"checkpoint_save", "training"},
    "teardown": set(),
}


@pytest.mark.parametrize("place", FAILURES)
def test_every_span_is_closed_whatever_fails(place):
    trainer(saving_every(4)).fit(Module(), loader())
    job = trainer(TelemetryCallback(RUN), saving_every(4), max_epochs=2)
    before = job.profiler, job.strategy.checkpoint_io
    with failing():
        job.fit(Module(**{place: fail}), loader(), loader(), ckpt_path="saved/step=4.ckpt")
    assert written.outcomes() == dict.fromkeys(FAILURES[place] | {"application"}, "error")
    assert written.spans("application")[0]["error"] == "ValueError: no good"
    assert written.summary()["open"] == []
    assert job.profiler is before[0]
    assert job.strategy.checkpoint_io is before[1]


@pytest.mark.parametrize("through_io", [True, False])
def test_a_load_is_seen_also_where_the_strategy_reads_by_itself(clock, through_io):
    class Slow(pl.strategies.SingleDeviceStrategy):
        def load_checkpoint(self, path, **options):
            checkpoint = super().load_checkpoint(path) if through_io else torch.load(path)
            clock.spend(5)
            return checkpoint

    trainer(saving_every(4)).fit(Module(), loader())
    job = trainer(TelemetryCallback(RUN), saving_every(4), strategy=Slow())
    job.test(Module(), loader(), "saved/step=4.ckpt", verbose=False)
    assert lengths("checkpoint_load") == [5]
    with pytest.raises(FileNotFoundError):
        job.test(Module(), loader(), "missing.ckpt")
    assert written.outcomes(launch=2) == {"checkpoint_load": "error", "application": "error"}


def test_a_failure_before_the_ranks_meet_is_recorded():
    class Unreachable(pl.strategies.SingleDeviceStrategy):
        setup_environment = fail

    with failing():
        trainer(TelemetryCallback(RUN), strategy=Unreachable()).fit(Module(), loader())
    assert written.outcomes() == {"distributed_setup": "error", "application": "error"}


def test_a_save_after_a_failure_is_recorded():
    rescue = pl.callbacks.OnExceptionCheckpoint("saved")
    with failing(), pytest.warns(UserWarning, match="last"):
        trainer(TelemetryCallback(RUN), rescue).fit(Module(batch_end=fail), loader())
    assert written.outcomes() == {"training": "error", "application": "error"}
    assert attribute("checkpoint_save", "samples") == [4]


def test_a_callback_that_fails_at_a_failure_leaves_no_span_open():
    class Clumsy(pl.Callback):
        def on_exception(self, *_):
            raise KeyError

    with pytest.raises(KeyError):
        trainer(Clumsy(), TelemetryCallback(RUN)).fit(Module(batch_end=fail), loader())
    assert written.outcomes() == {"training": "error", "application": "error"}


class Writer(pl.plugins.io.TorchCheckpointIO):
    """Each write waits until the Trainer is waiting for it, and then takes 30 s."""

    def __init__(self, clock, fails):
        self.clock, self.fails, self.awaited = clock, fails, threading.Event()

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        assert self.awaited.wait(120)
        self.clock.spend(30)
        if checkpoint["global_step"] == self.fails:
            raise OSError("disk full")
        super().save_checkpoint(checkpoint, path, storage_options)


class Background(pl.plugins.io.AsyncCheckpointIO):
    def teardown(self):
        self.checkpoint_io.awaited.set()
        super().teardown()


@pytest.mark.parametrize("trouble", [None, "write", "training"])
def test_a_background_save_has_its_true_duration_and_outcome(clock, trouble):
    writer = Writer(clock, fails=4 if trouble == "write" else None)
    job = trainer(TelemetryCallback(RUN), saving_every(2), plugins=Background(writer))
    module = Module(validation=fail if trouble == "training" else id)
    if trouble:
        with pytest.raises((OSError, ValueError), match=r"disk full|no good"):
            job.fit(module, loader(), loader())
    else:
        job.fit(module, loader(), loader())
    assert lengths("checkpoint_save") == [0, 0]
    assert lengths("checkpoint_write") == [30, 30]
    assert attribute("checkpoint_write", "step") == [2, 4]
    errors = [span.get("error") for span in written.spans("checkpoint_write")]
    assert errors == [None, "OSError: disk full" if trouble == "write" else None]
    assert (lengths("checkpoint_wait"), parts()) == ([60], {"checkpoint": 60})
    assert written.outcomes().get("application") == (trouble and "error")
    assert job.strategy.checkpoint_io.checkpoint_io is writer


def test_each_save_is_stored_even_from_inside_a_step(clock):
    def save(module):
        module.trainer.save_checkpoint("mine.ckpt")
        clock.spend(1)

    module = Module(forward=save, **taking(clock, gather=10))
    trainer(TelemetryCallback(RUN, keep=1)).fit(module, loader())
    assert lengths("checkpoint_save") == [10] * 4
    assert written.summary()["durations"]["step"]["max_ns"] == 1e9
    assert parts() == {"steps": 4, "checkpoint": 40}


def test_a_callbacks_cost_leaves_out_the_saves_that_it_asks_for(clock):
    class Slow(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            clock.spend(2)
            trainer.save_checkpoint("mine.ckpt")

    trainer(Slow(), TelemetryCallback(RUN)).fit(Module(**taking(clock, gather=10)), loader())
    [cost] = [cost for cost in written.summary()["costs"] if cost["ns"]]
    assert (cost["plugin"], cost["hook"], cost["ns"]) == (
        Slow().state_key,
        "on_train_batch_end",
        8e9,
    )
    assert lengths("step") == [0] * 4


def test_the_application_marks_spans_before_during_and_after(clock):
    telemetry = TelemetryCallback(RUN)

    @telemetry.span("augment")
    def augment(_):
        clock.spend(1)

    with telemetry.span("model_setup", source=Path("a/b"), size=7), telemetry.span("download"):
        clock.spend(50)
    trainer(telemetry).fit(Module(forward=augment), loader())
    clock.spend(1000)
    with failing(), telemetry.span("export"):
        clock.spend(5)
        fail()

    assert (lengths("download"), lengths("augment")) == ([50], [1] * 4)
    assert written.spans("model_setup")[0]["attributes"] == {"step": 0, "source": "a/b", "size": 7}
    assert (parents()["download"], parents()["augment"]) == ("model_setup", "training")
    assert written.outcomes() == {}
    assert written.outcomes(launch=2) == {"export": "error", "application": "error"}
    assert lengths("application", launch=2) == [5]
    with pytest.raises(ValueError, match="cannot be named 'step'"), telemetry.span("step"):
        pass


def test_a_span_in_a_loop_after_training_does_not_fill_the_folder(caplog):
    telemetry = TelemetryCallback(RUN)
    trainer(telemetry).fit(Module(), loader())
    for _ in range(30):
        with telemetry.span("inference"):
            pass
    assert len(list(Path(RUN).glob("telemetry/launch-*"))) == 21
    assert caplog.text.count("Put one span around the loop") == 1


def test_a_step_never_names_a_parent_that_was_thinned_out():
    telemetry, epoch = TelemetryCallback(RUN, keep=1), contextlib.ExitStack()

    class Marking(Module):
        def on_train_epoch_start(self):
            epoch.enter_context(telemetry.span("epoch"))

        def on_train_epoch_end(self):
            epoch.close()

    trainer(telemetry, max_epochs=4).fit(Marking(), loader())
    assert len(written.spans("epoch")) < 4
    assert written.outcomes() == {}


def test_a_marked_span_that_fails_before_any_trainer_is_recorded():
    with failing(), TelemetryCallback(RUN).span("dataset_setup"):
        fail()
    assert written.outcomes() == {"dataset_setup": "error", "application": "error"}


def test_a_span_around_several_calls_makes_them_one_launch():
    telemetry, module = TelemetryCallback(RUN), Module()
    job = trainer(telemetry)
    with telemetry.span("experiment"):
        job.fit(module, loader())
        job.save_checkpoint("final.ckpt")
        job.test(module, loader(), verbose=False)
        job.predict(module, loader())
    assert written.outcomes() == {}
    inside = [parents()[name] for name in ("training", "checkpoint_save", "test", "predict")]
    assert inside == ["experiment"] * 4
    assert not written.folder(2).exists()


def test_a_span_around_a_retry_is_in_both_launches():
    telemetry = TelemetryCallback(RUN)
    with telemetry.span("experiment"):
        with failing():
            trainer(telemetry).fit(Module(batch_end=fail), loader())
        for _ in range(2):
            trainer(telemetry).fit(Module(), loader())
    outcomes = [written.spans("experiment", launch=n)[0]["outcome"] for n in (1, 2, 3)]
    assert outcomes == ["error", "ok", "ok"]
    assert written.outcomes(launch=2) == written.outcomes(launch=3) == {}


def test_a_span_in_another_thread_is_left_out_with_one_warning(caplog):
    telemetry = TelemetryCallback(RUN)

    def upload(_):
        thread = threading.Thread(target=telemetry.span("upload")(lambda: None))
        thread.start()
        thread.join()

    trainer(telemetry).fit(Module(forward=upload), loader())
    assert written.spans("upload") == []
    assert caplog.text.count("'upload' is left out") == 1


def test_the_training_and_the_users_profiler_are_as_without_it():
    def fit(*callbacks):
        def look(module):
            assert isinstance(module.trainer.profiler, pl.profilers.SimpleProfiler)
            assert isinstance(module.trainer.strategy.checkpoint_io, pl.plugins.TorchCheckpointIO)

        module, profiler = Module(forward=look), pl.profilers.SimpleProfiler(extended=False)
        trainer(*callbacks, saving_every(2), profiler=profiler).fit(module, loader(), loader())
        counts = Counter({name: len(all) for name, all in profiler.recorded_durations.items()})
        theirs = {name: count for name, count in counts.items() if "Telemetry" not in name}
        return module.layers[1].weight.tolist(), torch.get_rng_state().tolist(), theirs

    assert fit(TelemetryCallback(RUN)) == fit()


def test_a_trainer_can_be_pickled_in_mid_launch():
    telemetry, copies = TelemetryCallback(RUN), []

    def take(module):
        module.on.clear()
        module.trainer.fit_loop.teardown()  # a loader's iterator cannot be pickled
        copies.append(pickle.loads(pickle.dumps(module.trainer)))

    module = Module(batch_end=take)
    trainer(telemetry, max_steps=1).fit(module, loader())
    assert type(copies[0].profiler) is pl.profilers.PassThroughProfiler
    assert type(copies[0].strategy.checkpoint_io) is pl.plugins.TorchCheckpointIO
    assert written.outcomes() == {}


def test_the_tuners_steps_are_not_the_runs():
    module, job = Module(), trainer(TelemetryCallback(RUN))
    module.lr = 0.1
    pl.tuner.Tuner(job).lr_find(module, loader(), num_training=4, update_attr=False)
    job.fit(module, loader())
    assert (written.spans("step"), written.outcomes()) == ([], {})
    assert attribute("step", "samples", launch=2) == [4, 8, 12, 16]


def test_a_failure_in_the_tuner_closes_the_launch():
    module, job = Module(forward=fail), trainer(TelemetryCallback(RUN))
    with failing():
        pl.tuner.Tuner(job).lr_find(module, loader(), update_attr=False)
    assert written.outcomes() == {"application": "error"}


def test_mistakes_are_refused_before_the_first_step():
    Path("file").touch()
    with pytest.raises(ConfigError, match="Name a local folder"):
        TelemetryCallback("s3://bucket/run")
    with pytest.raises(ValueError, match="'keep' must be >= 1"):
        TelemetryCallback(RUN, keep=0)
    with pytest.raises(ConfigError, match=r"cannot write in .*file: Not a directory"):
        trainer(TelemetryCallback("file")).fit(Module(forward=fail), loader())
    with pytest.raises(ConfigError, match="more than one TelemetryCallback"):
        trainer(TelemetryCallback("a"), TelemetryCallback("b")).fit(Module(forward=fail), loader())
