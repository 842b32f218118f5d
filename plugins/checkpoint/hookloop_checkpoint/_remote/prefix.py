"""The manifests under a prefix, which order the launches and shut out the earlier ones.

To take over and to publish are both to create the manifest with the next number. Only one can, so
a launch that has been taken over learns of it before it has changed anything that counts.
"""

import logging
import platform
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop_checkpoint._format import CheckpointError
from hookloop_checkpoint._history import next_launch
from hookloop_checkpoint._remote.client import Client, StorageError
from hookloop_checkpoint._remote.records import RunManifest, seal, unseal

logger = logging.getLogger("hookloop.checkpoint")

MANIFESTS, PARTS = "manifests", "parts"

_MANIFEST_KEY = re.compile(rf"{MANIFESTS}/([0-9]{{10}})(\.copy)?(\..*draft)?")
_PART_KEY = re.compile(rf"{PARTS}/launch-([0-9]+)/([^/]+).*")


class TakenOverError(ConfigError):
    """A later launch holds the prefix."""


def launch_folder(launch: int) -> str:
    return f"{PARTS}/launch-{launch}"


def _manifest_keys(client: Client) -> list[re.Match[str]]:
    """The newest come first, each before its copy."""
    found = filter(None, map(_MANIFEST_KEY.fullmatch, client.keys(MANIFESTS)))
    return sorted(found, key=lambda match: (-int(match[1]), match[0]))


def _newest_number(client: Client) -> int:
    return max((int(match[1]) for match in _manifest_keys(client) if not match[3]), default=0)


def read_prefix(client: Client) -> RunManifest:
    """The newest manifest. A prefix that has lost all of them does not pass for an empty one."""
    while True:
        keys = [match for match in _manifest_keys(client) if not match[3]]
        number, problems = int(keys[0][1]) if keys else 0, []
        for match in keys:
            try:
                record = unseal(client.get(match[0]), f"{client.url}/{match[0]}")
            except FileNotFoundError:
                problems.append(f"{client.url}/{match[0]} is missing")
            except CheckpointError as error:
                problems.append(str(error))
            else:
                if not problems or _newest_number(client) == number:
                    for problem in problems:
                        logger.warning("passing over a damaged manifest: %s", problem)
                    return attrs.evolve(RunManifest.from_record(record), number=number)
        if not keys and not any("/step-" in key for key in client.keys(PARTS)):
            return RunManifest()
        if _newest_number(client) == number:  # Otherwise a job has just replaced it.
            problem = "\n  ".join([f"{client.url} holds a run, but no whole manifest.", *problems])
            fix = "Put back a good copy, or choose another prefix to start again."
            raise CheckpointError(f"{problem}\n{fix}")


def try_permissions(client: Client, launch: int) -> bool:
    """Writes and deletes an object. Returns whether the store refuses to create it twice."""
    key = f"{launch_folder(launch + 1)}/probe-{secrets.token_hex(8)}"  # The holder spares this.
    client.create(key, b"probe")
    is_exclusive = not client.create(key, b"probe")
    with suppress(FileNotFoundError):  # A launch that has just taken over has cleared it.
        client.get(key)
    client.delete([key])
    return is_exclusive


class Lease:
    """Owns the right to change a prefix, which lasts until a later launch takes over."""

    def __init__(self, client: Client, change: Callable[[RunManifest], RunManifest]) -> None:
        """Takes the prefix over at once, with what `change` makes of the newest manifest.

        `change` gets that manifest with this launch's number, which it may raise.
        """
        self._client = client
        holder = f"{platform.node()} {secrets.token_hex(8)}"
        while True:
            last = read_prefix(client)
            if last.holder == holder:  # The answer to an earlier try was lost.
                self.manifest = last
                return
            launch = next_launch(last.launch)
            mine = attrs.evolve(last, number=last.number + 1, launch=launch, holder=holder)
            self.manifest = change(mine)
            if self._append(self.manifest):
                return

    def require(self) -> None:
        """Raises if the prefix has been taken over, and else brings `manifest` up to date."""
        if _newest_number(self._client) == self.manifest.number:
            return
        newest = read_prefix(self._client)
        if newest.holder != self.manifest.holder:
            what = (
                f"was taken over on {newest.holder.split(' ')[0]}" if newest.run else "was emptied"
            )
            raise TakenOverError(
                f"plugins.checkpoint.remote: {self._client.url} {what}, so this job has stopped "
                "and publishes nothing more. To run two jobs at once, give each its own prefix."
            )
        self.manifest = newest

    def publish(self, **changes: Any) -> None:
        manifest = attrs.evolve(self.manifest, number=self.manifest.number + 1, **changes)
        if not self._append(manifest):
            self.require()
            raise StorageError(f"{self._client.url} has not taken manifest {manifest.number}")
        self.manifest = manifest

    def _append(self, manifest: RunManifest) -> bool:
        key, data = f"{MANIFESTS}/{manifest.number:010d}", seal(manifest)
        try:
            if not self._client.create(key, data) and self._client.get(key) != data:
                return False
        except FileNotFoundError:
            return False
        # Old manifests are deleted, so the number may have been free for the second time.
        if _newest_number(self._client) > manifest.number:
            self._client.delete([key])
            return False
        self._client.put(f"{key}.copy", data)  # One damaged object must not cost the whole run.
        return True

    def sweep(self, spared: str = "") -> None:
        """Deletes what this launch or an earlier one wrote, unless the manifest names it.

        That is safe even after a takeover, since the successor starts from this manifest.
        """
        manifest = self.manifest
        old = [key[0] for key in _manifest_keys(self._client) if int(key[1]) < manifest.number]
        unused = self._unused(manifest, lambda launch: launch <= manifest.launch)
        self._client.delete([*old, *(key for key in unused if key != spared)])

    def withdraw(self) -> None:
        """After a takeover, deletes what this launch has uploaded in vain."""
        newest = read_prefix(self._client)
        self._client.delete(self._unused(newest, lambda launch: launch == self.manifest.launch))

    def _unused(self, manifest: RunManifest, is_ours: Callable[[int], bool]) -> list[str]:
        used = set(manifest.places())
        return [
            key
            for key in self._client.keys(PARTS)
            if (match := _PART_KEY.fullmatch(key)) and is_ours(int(match[1]))
            if not {key, key.rpartition("/")[0]} & used
        ]
