"""`init_from` with a URL."""

import logging
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from hookloop import ConfigError, Run
from hookloop_checkpoint._ranks import gather_results
from hookloop_checkpoint._remote.fetcher import Fetched, Fetcher, connect_on_all_ranks
from hookloop_checkpoint._remote.parts import Downloader
from hookloop_checkpoint._remote.reading import (
    TIMEOUT,
    Location,
    candidates,
    despite_pruning,
    read_run,
)
from hookloop_checkpoint._store import CheckpointStore, first_intact

logger = logging.getLogger("hookloop.checkpoint")


def fetch_weights(
    run: Run, peers: Sequence[int], location: Location, clean_ups: ExitStack
) -> dict[str, Any]:
    """The unread weights of the prefix's newest whole checkpoint. Every rank must call it.

    They can be read until `clean_ups` is closed.
    """
    scratch = CheckpointStore(run.dir).scratch("init")
    if run.rank == peers[0]:
        clean_ups.callback(shutil.rmtree, scratch, ignore_errors=True)

    def fetch() -> Fetched:
        store = CheckpointStore(scratch, run.holds_dir)
        ranked = gather_results(
            run, lambda: candidates(read_run(client), "last", client.url) if run.rank == 0 else []
        )[0]
        fetcher = Fetcher(run, peers, Downloader(client), store)
        chosen, fetched = first_intact(ranked, fetcher.fetch, quiet=run.rank > 0)
        if run.rank == 0:
            step = chosen.manifest.step
            logger.info("starting from the weights of step %d at %s", step, client.url)
        return fetched

    try:
        client = connect_on_all_ranks(run, location, TIMEOUT, clean_ups)
        fetched = despite_pruning(fetch)
    except ConfigError as error:
        raise ConfigError(f"init_from: {error}") from None
    return fetched.final_weights() if fetched.has_final else fetched.state()["model"]
