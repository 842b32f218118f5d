"""Every hook: when it fires, and what holds then.

Hooks fire on every rank, on the loop's thread. An implementation is a method marked `@hookimpl`
that declares only the arguments that it needs.

**Work hooks** do something. A plugin replaces one by implementing it; core's default then does
not run, and a second replacement is an error. A plugin times, guards or alters one with
`@hookimpl(wrapper=True)` and `return (yield)`. The wrapper of an earlier plugin is outermost.

**Events**, named `on_...`, go to the task and then to each plugin in the order of the YAML. An
`_end` event means that the thing finished: a step that raised, or an epoch cut short, gets none.

The hooks fire in this order. Work hooks are in parentheses.

```
(init_distributed, fetch_run)
on_run_start
  (the build hooks, parallelize, load_checkpoint)
  on_train_start
    on_epoch_start
      (build_sampler)
      on_step_start
        (build_rollout)                             if the model makes the data
        (train_step)                                each of whose updates has:
          (fetch_batch) on_batch_start (compute_loss, backward) on_batch_end    once a batch
          on_retry, and the batches again           if memory runs out under micro_batch_size: auto
          on_gradients (optimizer_step)
      on_step_end
      on_eval_start                                 when due, and after the last step
        (fetch_batch) on_eval_batch_start (compute_loss) on_eval_batch_end
      (derive_metrics) on_eval_end
      (derive_metrics) on_metrics                   when a row is due
    on_epoch_end
      (save_checkpoint)                             when asked for, after all the step's events
  on_train_end
  the test split, through the same evaluation events, then on_metrics
  (finish_saving)
on_error                                            only on failure
on_run_end                                          always
(store_run)
```
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from hookloop._plugins.markers import hookspec

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping, Sequence
    from concurrent.futures import Future
    from pathlib import Path

    from torch import Tensor, nn
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

    from hookloop import Mean, Run

# The task


@hookspec(firstresult=True)
def build_dataset(run: Run, split: str) -> Any:
    """Returns the data of `split`, or None for a split that the task lacks.

    Fires for "train", "val" and "test", in that order, before `build_model`. The data is an
    indexable dataset, an `IterableDataset`, or a loader: any other iterable, taken to yield
    batches. For "val" and "test" it may be a dict of these; the splits are then `val/NAME`,
    and `val/loss` is the mean over all of them, unless a task or plugin supplies that name.
    Data with a `set_epoch` method gets the number of each training epoch, and 0 in an evaluation.
    For `train.micro_batch_tokens`, a dataset has `sample_lengths(indices)`, a number for each.
    `hookloop.predict` asks for "train" and then "predict", and nothing else asks for that split.
    """


@hookspec(firstresult=True)
def build_model(run: Run) -> nn.Module:
    """Returns the model. Core moves it to `run.device`.

    The global random generators have just been seeded with `run.seed`. A model returned in eval
    mode is put in train mode; one in train mode keeps the mode of each of its modules.
    """


@hookspec(firstresult=True)
def compute_loss(
    run: Run, model: nn.Module, batch: Any, update: str | None
) -> Tensor | Mean | Mapping[str, Tensor | Mean | float]:
    """Returns the loss of one batch: a scalar tensor, a `Mean`, or a mapping of these with "loss".

    Fires under autocast, in training and in evaluation; `run.split` tells which. `batch` is on
    the device and `model` is the wrapped module, so call its `forward`. The weight of a plain
    tensor is the number of samples in the batch. A mapping's entries are logged under the split
    (`val/accuracy`), and may differ from batch to batch. An entry may be a torchmetrics object that
    this call has updated. An evaluation needs no "loss", and may return None.
    """


# Work that core does unless a plugin replaces it


@hookspec(firstresult=True)
def init_distributed(run: Run) -> None:
    """Sets up the process group: by default gloo, with NCCL for CUDA, and none for one rank.

    It comes before `on_run_start`, because the ranks need it to agree on the run folder.
    """


@hookspec(firstresult=True)
def build_collate(run: Run, split: str) -> Callable[[list[Any]], Any] | None:
    """Returns the function that makes a batch of a list of samples. It runs in the workers.

    Returning None selects the default: torch's `default_collate`, extended to dataclasses and attrs
    classes. The hook does not fire for a split that has a loader.
    """


@hookspec(firstresult=True)
def build_loader(run: Run, split: str, dataset: Any) -> Iterable[Any] | None:
    """Returns an iterable of batches for `dataset`, or None to leave the batching to core.

    Use it for length buckets and token budgets. The loader is iterated once an epoch, one batch
    ahead of the loop, and `train.accumulate` of its batches make a step.
    """


@hookspec(firstresult=True)
def build_sampler(run: Run, dataset: Any) -> Iterable[int] | None:
    """Returns one epoch's indices into the training dataset, for all ranks together, or None.

    Use it to balance classes or for a curriculum. Return a torch `Sampler` or any other iterable,
    whose length is the epoch's. None selects the order that `train.shuffle` gives. It fires each
    epoch, after `on_epoch_start`, with the global generators seeded alike on all ranks. Core
    batches the indices, shares them out and saves them, so a resume does not ask again.

    Under `train.epochs` it fires once more, before the schedulers are built, if `run.total_steps`
    may be needed that early: by a plugin's `build_scheduler` or `on_train_start`, or by a scheduler
    class in the config.
    """


@hookspec(firstresult=True)
def build_rollout(run: Run, model: nn.Module, size: int) -> Any:
    """Returns this rank's samples for one step, for a task whose model makes its training data.

    It takes the place of the "train" dataset, and fires once a step, after `on_step_start`, for
    all of the step's updates. `size` is this rank's share of `train.batch_size`, but any number of
    samples will do. Return a list of samples, or a dict or tuple of tensors with a row for each.
    `model` is the user's module, whole even under FSDP, in eval mode, under autocast and with no
    grad. The global generators are seeded by the step and the rank.
    """


@hookspec(firstresult=True)
def parallelize(run: Run, model: nn.Module) -> nn.Module:
    """Returns the module that `compute_loss` gets, before any compiling.

    The default follows `train.strategy`, and on one rank returns `model`. A replacement must
    average the gradients over the ranks, and gets the model on the CPU under `fsdp`.
    """


@hookspec(firstresult=True)
def build_optimizer(
    run: Run, model: nn.Module
) -> Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer | Sequence[Optimizer]]:
    """Returns the optimizer, or several over different parameters, which then step together.

    A mapping names the optimizers, so that `train_step` can update them in turn. `model` is the
    user's module, on the device. The default follows the `optimizer` section.
    """


@hookspec(firstresult=True)
def build_scheduler(run: Run, optimizer: Optimizer) -> LRScheduler | None:
    """Returns the scheduler of one optimizer, or None to leave its rates alone.

    It is stepped once a step, even if the update is skipped. The default follows the `schedule`
    section.
    """


@hookspec(firstresult=True)
def train_step(run: Run) -> None:
    """Makes a step's updates, by calling `run.update`. The default is one `run.update()`.

    Implement it to update named optimizers in turn, as a GAN does, or one of them several times,
    as PPO does. A step is still one global batch, and each update goes over all of it. The hooks
    that fire in an update get its name as `update`, which is None anywhere else. A named update's
    metrics go under `train/NAME/`. Every rank must make the same calls, and what this hook draws
    from the global generators is the same on all.
    """


@hookspec(firstresult=True)
def predict_batch(run: Run, model: nn.Module, batch: Any) -> Tensor | list[Any] | Mapping[str, Any]:
    """Returns a tensor, a list, or a mapping of these, with one item for each sample of `batch`.

    Only `hookloop.predict` fires it: under autocast, in eval mode and with no grad. The default
    returns `model(batch[0])` for a list or a tuple, `model(**batch)` for a mapping, and else
    `model(batch)`.
    """


@hookspec(firstresult=True)
def backward(run: Run, loss: Tensor, update: str | None) -> None:
    """Adds the gradient of `loss` to the parameters. The default is `loss.backward()`.

    `loss` has been multiplied by the batch's weight and by the fp16 loss scale. Core undoes both
    afterwards. A batch of weight zero has no backward pass.
    """


@hookspec(firstresult=True)
def optimizer_step(run: Run, update: str | None) -> None:
    """Applies the update. The default steps each of `run.optimizers`.

    The gradients are finite and clipped, and the rates include `run.lr_scale`. It does not fire
    for a skipped step. Core clears the gradients afterwards.
    """


@hookspec(firstresult=True)
def fetch_batch(run: Run, split: str) -> Any:
    """Waits for the next batch of `split` and returns it, on the device.

    A plugin may wrap this hook, but not replace it.
    """


@hookspec(firstresult=True)
def evaluate(run: Run, split: str) -> None:
    """Scores one split, from `on_eval_start` to `on_eval_end`.

    A plugin may wrap this hook, but not replace it. A wrapper can swap other weights in before its
    `yield`, and swap them out after it. In a prediction it fires for every few batches, with the
    split "predict", and without the evaluation's events or the wrappers of observers.
    """


@hookspec
def derive_metrics(run: Run, metrics: dict[str, float]) -> Mapping[str, float] | None:
    """Returns new metrics to add to `metrics`, under their full names, before they are logged.

    Every plugin may implement it, and sees what earlier ones added. It fires once for each
    evaluated split, with that split's metrics and `run.collected`, and once for the training
    metrics of each row; `run.split` tells which. It is an error to return a name that `metrics`
    already has.
    """


@hookspec(firstresult=True)
def save_checkpoint(run: Run, state: Mapping[str, Any]) -> Path | Future[Path] | None:
    """Stores `state`, nested dicts and lists of tensors and JSON values. There is no default.

    Fires after all of a step's events if a checkpoint was requested, after the last step, on a
    signal or `run.pause`, and after an exception that left the state unchanged since the last step.
    The tensors are the live ones, so copy any that you need after the hook returns. `state["rank"]`
    is this rank's own. The rest is the same on every rank, except that FSDP's tensors are DTensors,
    split by rows.

    Return the path once it is durable, or a future of it: core waits for that before the next
    save and before `on_run_end`. After a failure, `run.ending` is "failed".

    A plugin that sets `keeps_final_weights: ClassVar = True` is called once more if `on_train_end`
    changes the weights, with `state["final"]` set. It stores that state's `"model"` alone, beside
    the step's checkpoint, and `load_checkpoint` gives it back as `"final_model"`.
    """


@hookspec(firstresult=True)
def load_checkpoint(run: Run) -> Mapping[str, Any] | None:
    """Returns a state that `save_checkpoint` stored, or None to start at step 0.

    Fires once everything is built. Core restores the state. There is no default. A state of only
    `{"model": state_dict}` gives the weights for a run that starts at step 0, or with
    `"start": {"step": 300, "epoch": 2}` beside them, at that step and at that epoch's start. A
    tensor may be replaced by any object that has its `shape` and returns rows when it is sliced, so
    that each rank reads only its own shard.
    """


@hookspec
def fetch_run(run: Run, ranks: Sequence[int]) -> None:
    """Brings a run that is kept somewhere else into `run.dir`, before anything reads that folder.

    The launch holds the folder, and has written only `run.json`. If `config.yaml` or
    `metrics.jsonl` is there afterwards, core carries the run on, with the `finished_at` that
    `run.json` then has. Every plugin may implement this hook and the next two, and only
    `hookloop.train` fires them.

    `ranks` are those that see this rank's folder, in order. They are all the ranks, unless the
    plugin that saves sets `joins_folders = True`, which lets each node have a folder of its own.
    """


@hookspec
def finish_saving(run: Run) -> None:
    """Waits for what follows the launch's last save, such as an upload, and raises if that fails.

    The run counts as finished only after this. It also fires after a failure, once `run.ending`
    is set, and in a launch that finds nothing to train.
    """


@hookspec
def store_run(run: Run) -> None:
    """Copies the last of `run.dir` to somewhere else, after every plugin's `on_run_end`.

    It fires however the launch went, unless `fetch_run` raised. The launch still holds the folder,
    but nothing watches for a hang or a signal any more.
    """


@hookspec
def add_hookspecs() -> object:
    """Returns a class or module of `@hookloop.hookspec` functions: hooks that this plugin offers.

    Fires when the config is loaded, before there is a run. Fire them through `run.hook`. Other
    plugins implement them with `@hookimpl(optionalhook=True)`, and so load without this one too.
    """


# Events


@hookspec
def on_run_start(run: Run) -> None:
    """The launch holds `run.dir` and knows `run.device`. Nothing is built yet."""


@hookspec
def on_train_start(run: Run) -> None:
    """Everything is built and any checkpoint is restored. Fires once a launch."""


@hookspec
def on_epoch_start(run: Run) -> None:
    """Epoch `run.epoch` begins, and none of its data is read. A resume does not repeat it."""


@hookspec
def on_step_start(run: Run) -> None:
    """A step begins, before its first batch is fetched. `run.step` steps are done."""


@hookspec
def on_batch_start(run: Run, batch: Any, update: str | None) -> None:
    """A training batch is on the device, before its forward pass."""


@hookspec
def on_batch_end(run: Run, batch: Any, update: str | None) -> None:
    """A training batch has had its backward pass."""


@hookspec
def on_retry(run: Run, split: str, batch_size: int, update: str | None) -> None:
    """Memory has run out, and `train.micro_batch_size: auto` goes over the same samples again.

    They are those of the update, or of one step of an evaluation. They come in batches of at most
    `batch_size`, whose hooks fire again. Core has undone the gradients, the buffers and what was
    logged, counted or collected. Undo here what your plugin has kept of those batches. Under DDP
    it fires only on the rank that ran out.
    """


@hookspec
def on_gradients(run: Run, update: str | None) -> None:
    """The parameters hold the gradient of the step's mean loss: reduced, unscaled, unclipped.

    `run.grad_norm` is its norm, which may be non-finite. This is the place for `run.skip_update`.
    If any plugin that implements this hook is not an observer, it may have changed the gradients,
    so core measures their norm again before it clips them.
    """


@hookspec
def on_step_end(run: Run) -> None:
    """`run.step` and the schedule have advanced. `run.updated` says whether the weights did."""


@hookspec
def on_eval_start(run: Run, split: str) -> None:
    """The evaluation of `split` begins. Until it ends, the model is in eval mode, with no grad."""


@hookspec
def on_eval_batch_start(run: Run, batch: Any, update: str | None) -> None:
    """An evaluation batch is on the device, before its forward pass."""


@hookspec
def on_eval_batch_end(run: Run, batch: Any, update: str | None) -> None:
    """An evaluation batch has been scored."""


@hookspec
def on_eval_end(run: Run, split: str, metrics: Mapping[str, float]) -> None:
    """`split` has been scored. `metrics` has full names (`val/loss`) and the derived metrics."""


@hookspec
def on_metrics(run: Run, metrics: Mapping[str, float]) -> None:
    """The row of step `run.step` is complete: plain floats, reduced over ranks.

    Metrics that come after a step's row, such as the test split's, arrive in a second call.
    """


@hookspec
def on_epoch_end(run: Run) -> None:
    """Epoch `run.epoch` has used all its data, and its last step has had its row."""


@hookspec
def on_train_end(run: Run) -> None:
    """The last step is done, validated and handed to `save_checkpoint`. The test split follows.

    Weights that are changed here, as by SWA, are saved too. If the run is lengthened later, it
    resumes from the weights as they were before this event.
    """


@hookspec
def on_checkpoint_saved(run: Run, step: int, path: Path | None) -> None:
    """The checkpoint of `step` is durable. After a background save, the run may have moved on."""


@hookspec
def on_checkpoint_failed(run: Run, step: int, error: BaseException) -> None:
    """The checkpoint of `step` was not stored. If it was the launch's last, the launch fails."""


@hookspec
def on_checkpoint_uploaded(run: Run, step: int, url: str) -> None:
    """The checkpoint of `step` is safe at `url`, and would survive the loss of this machine.

    The plugin that stores it fires this. If the store is slow, not every checkpoint gets there.
    """


@hookspec
def on_media(
    run: Run, name: str, kind: Literal["text", "image", "audio", "histogram"], value: Any
) -> None:
    """There is text, an image, audio or a histogram to show. Only tasks and plugins fire this.

    For example: `run.hook.on_media(name="val/sample", kind="text", value=text)`. Text is a str. An
    image is a (channels, height, width) tensor, uint8 or in [0, 1]. Audio is a pair of a 1-D tensor
    in [-1, 1] and its sample rate. A histogram is a tensor of the values.
    """


@hookspec
def on_error(run: Run, error: Exception, phase: str, batch: Any) -> None:
    """The launch is failing with `error`. Every plugin is called, even if another one raises.

    `phase` is "setup", "data", "forward", "backward", "optimizer", "evaluation", "checkpoint" or
    "events". `batch` is the current batch, or None.
    """


@hookspec
def on_run_end(run: Run) -> None:
    """The launch is over, however it went, and every save has finished.

    Every plugin is called, even if another one raises, and even if its own `on_run_start` never
    ran.
    """
