"""A launch's uploads as the loop sees them: what it is told, and how long it waits at its end."""

import logging
from collections import deque

from hookloop import ConfigError, Run
from hookloop_checkpoint._remote.channel import CLOSING, FINISHING, Follower
from hookloop_checkpoint._remote.client import Client, StorageError
from hookloop_checkpoint._remote.prefix import TakenOverError
from hookloop_checkpoint._remote.publisher import Publisher
from hookloop_checkpoint._remote.share import Share
from hookloop_checkpoint._remote.uploader import Uploader

logger = logging.getLogger("hookloop.checkpoint")

_SAVES_BEHIND = 4
_GRACE_SECONDS = 5
"""For an upload on several ranks after one has failed. The watchdog ends the job soon after."""


class Uploads:
    """Owns the news of the upload thread, and the record of the launch's wait for it."""

    def __init__(
        self, client: Client, side: Publisher | Follower, share: Share, published: deque[int]
    ) -> None:
        """`side` appends each step that is safe to `published`."""
        self._client, self._share, self._published = client, share, published
        self._publisher = side if isinstance(side, Publisher) else None
        self._uploader = Uploader(side.advance)
        self._has_finished = self._has_given_up = self._warned_of_lag = False

    @property
    def in_use(self) -> frozenset[int]:
        return self._share.in_use

    def note_save(self, saves: int) -> None:
        """The writer's thread calls this when the launch's save of that number has ended."""
        self._uploader.move_on(saves=saves)
        behind = saves - max(self._publisher.covered.saves, 0) if self._publisher else 0
        if behind >= _SAVES_BEHIND and not self._warned_of_lag:
            self._warned_of_lag = True
            logger.warning(
                "%s is %d saves behind. Training goes on, and each upload takes the newest "
                "checkpoint and the best. To have every one uploaded in time, save less often.",
                *(self._client.url, behind),
            )

    def poll(self, run: Run) -> None:
        while self._published:
            run.hook.on_checkpoint_uploaded(step=self._published.popleft(), url=self._client.url)
        if self._uploader.taken_over is not None and not self._has_given_up:
            self._has_given_up = True
            raise self._uploader.taken_over

    def wait_for_newest(self) -> None:
        if self._publisher:
            self._publisher.is_hurried = True
        self._uploader.wait()

    def wait_for_all(self) -> None:
        self._uploader.wait()

    def finish(self, run: Run, *, hurry: bool) -> None:
        """Raises unless the launch's last checkpoint gets there. `hurry` skips older ones."""
        if self._has_given_up:
            return
        self._has_given_up = True  # Until the wait has ended well, a second one would be in vain.
        if self._publisher:
            self._publisher.is_hurried = hurry
        try:
            if run.ending is None or run.world_size == 1:
                self._uploader.move_on(stage=FINISHING)
                self._uploader.wait()
            else:
                self._uploader.wait(_GRACE_SECONDS)
            if self._publisher and (reason := self._publisher.why_incomplete()):
                raise StorageError(reason)
        except TakenOverError:
            raise
        except TimeoutError as error:
            if run.ending is None:
                raise _not_uploaded(self._client.url, error) from None
        except (OSError, ConfigError) as error:
            raise _not_uploaded(self._client.url, error) from None
        self._has_given_up, self._has_finished = False, True
        self.poll(run)

    def send_last_logs(self, run: Run) -> None:
        """A launch that did not wait for its checkpoint, as after a second Ctrl-C, sends none."""
        is_alone = run.world_size > 1 and run.ending == "failed"
        if self._has_given_up or not self._has_finished or not run.holds_dir():
            return
        if self._publisher:
            self._publisher.is_alone = is_alone
        elif is_alone:
            return
        self._uploader.move_on(stage=CLOSING)
        try:
            self._uploader.wait(None if self._publisher else 2 * self._client.timeout)
        except Exception as error:  # It must not hide the error that ended the launch.
            logger.warning("the launch's last logs were not uploaded: %s", error)

    def stop(self) -> None:
        self._uploader.stop()


def _not_uploaded(url: str, cause: Exception) -> StorageError:
    return StorageError(
        f"the launch's last checkpoint is on this disk, but not at {url}. Run the same command "
        f"again to upload it. The cause: {cause}"
    )
