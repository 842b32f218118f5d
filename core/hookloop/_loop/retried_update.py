"""An update's passes under `train.micro_batch_size: auto`, and how a failed attempt is undone."""

from collections.abc import Callable

import attrs

from hookloop._data.feed import Feed
from hookloop._loop.auto_size import AutoSize
from hookloop._loop.batches import Batch
from hookloop._loop.step_batches import StepBatches
from hookloop._model.buffers import Buffers
from hookloop._optim.update import Update


@attrs.frozen(kw_only=True, eq=False)
class RetriedUpdate:
    """Owns the copy of the buffers and gradients with which an update began."""

    _auto_size: AutoSize
    _feed: Feed
    _batches: StepBatches
    _buffers: Buffers

    def accumulate(self, update: Update, one_batch: Callable[[Update, Batch], None]) -> None:
        self._buffers.remember()
        reduces_late = self._auto_size.retries_alone
        undo_gradients = update.gradients.undo_point()

        def passes() -> None:
            for batch in self._batches.of_update():
                # DDP reduces during the last backward pass, and that cannot be taken back. With no
                # batch marked as the last, it reduces afterwards.
                one_batch(update, batch._replace(is_last=False) if reduces_late else batch)

        def undo() -> None:
            undo_gradients()
            self._buffers.restore()
            self._batches.forget()

        self._auto_size.fit(self._feed, passes, undo)
