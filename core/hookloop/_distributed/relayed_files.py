"""The folder `ranks/` of a job whose nodes each have their own."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from hookloop._distributed.rank_files import RankFiles, Record
from hookloop._distributed.relay import Message, Relay
from hookloop._distributed.topology import Topology

_PATIENCE = 2.0
"""Seconds for a message to reach the other ranks."""


class RelayedFiles(RankFiles):
    """Owns the relay that stands in for a shared folder.

    Every node gets the first failure, and rank 0's gets every rank's stack.
    """

    def __init__(
        self, run_dir: Path, holds_dir: Callable[[], bool], topology: Topology, peers: Sequence[int]
    ) -> None:
        super().__init__(run_dir, holds_dir, topology, peers)
        self._size = topology.size
        self._relay = Relay(topology, self._answer)

    def close(self) -> None:
        self._relay.close()
        super().close()

    def _answer(self, relay: Relay, message: Message) -> None:
        kind, sender = message["kind"], message["from"]
        if not self._holds_dir():
            return
        if kind == "failure" and not relay.received(kind):
            self._keep(message["body"])
            relay.post("knows")
        elif kind == "roll call" and not relay.received(kind):
            relay.post("lives")
        elif "attachment" in message and sender not in self._peers:
            with suppress(OSError):
                self._stack_path(sender).write_text(message["attachment"])

    def _announce(self, failure: Record) -> None:
        """Of two failures at once, all ranks keep the one that reaches the store first."""
        self._relay.post("failure", failure)
        self._relay.wait_until(lambda: self._relay.received("failure"), _PATIENCE)
        if not self._relay.received("failure"):
            self._keep(failure)

    def wait_until_known(self) -> None:
        """The store may end with this rank, and take the message with it."""
        if failure := self.failure():
            # The rank at fault may be dead. One that is only stuck has said where, and listens.
            silent = {failure["rank"]} - self._relay.received("place").keys()
            others = set(range(self._size)) - silent
            self._relay.wait_until(lambda: others <= {*self._relay.received("knows")}, _PATIENCE)

    def call_roll(self) -> None:
        self._relay.post("roll call")

    def silent_rank(self) -> int | None:
        if not self._relay.received("roll call") or not self._relay.is_connected:
            return None if 0 in self._peers else 0  # The store is on rank 0's node.
        return min(set(range(self._size)) - {*self._relay.received("lives")}, default=None)

    def raise_alarm(self) -> None:
        self._relay.post("alarm")

    def alarm_is_raised(self) -> bool:
        return bool(self._relay.received("alarm"))

    def write_place(self, place: str, collectives_entered: int) -> None:
        stack = None
        with suppress(OSError):
            stack = self._stack_path(self._rank).read_text(errors="replace")
        self._relay.post("place", {"place": place, "at": collectives_entered}, attachment=stack)

    def read_place(self, rank: int) -> Record | None:
        return self._relay.received("place").get(rank)
