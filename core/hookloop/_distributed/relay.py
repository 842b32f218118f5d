"""Carries the watchdog's messages between nodes that share no folder.

They go through the process group's store, which takes no collective. Its host may vanish without
closing the connection, so only a thread of its own ever waits for it.
"""

import json
import queue
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

import torch.distributed as dist

from hookloop._distributed.stalls import TICK
from hookloop._distributed.topology import Topology

Message = dict[str, Any]


class Relay:
    """Owns this rank's connection to the store, and its copy of all ranks' messages."""

    def __init__(self, topology: Topology, on_message: Callable[["Relay", Message], None]) -> None:
        """Every rank must call it. The relay's thread hands each message to `on_message`."""
        store: Any = dist.distributed_c10d._get_default_store()
        name = topology.broadcast(secrets.token_hex(8))
        # This is a clone, because the loop may be waiting on the group's own connection.
        store = dist.PrefixStore(f"hookloop/relay/{name}", store.clone())
        self._store = cast(Any, store)  # torch's stubs lack `clone` and `append`.
        self._store.append("messages", "\n")  # To read a missing key is to wait for it.
        self._rank = topology.rank
        self._on_message = on_message
        self._outbox: queue.SimpleQueue[tuple[str, str] | None] = queue.SimpleQueue()
        self._messages: list[Message] = []
        self._thread = threading.Thread(target=self._exchange, name="hookloop-relay", daemon=True)
        self._thread.start()

    @property
    def is_connected(self) -> bool:
        return self._thread.is_alive()

    def post(self, kind: str, body: object = None, *, attachment: str | None = None) -> None:
        """Every rank gets the message, in the same order. Only rank 0 gets the attachment."""
        message = {"kind": kind, "from": self._rank, "body": body, "has_more": bool(attachment)}
        if attachment:
            self._outbox.put((f"{kind}/{self._rank}", attachment))
        self._outbox.put(("messages", json.dumps(message) + "\n"))

    def received(self, kind: str) -> dict[int, Any]:
        """The body of each rank's first message of that kind, in the order of their arrival."""
        bodies: dict[int, Any] = {}
        for message in self._messages:
            if message["kind"] == kind:
                bodies.setdefault(message["from"], message["body"])
        return bodies

    def wait_until(self, condition: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and self.is_connected and time.monotonic() < deadline:
            time.sleep(0.02)

    def close(self) -> None:
        self._outbox.put(None)
        self._thread.join(4 * TICK)

    def _exchange(self) -> None:
        with suppress(RuntimeError):  # The store's host has gone.
            while True:
                with suppress(queue.Empty):
                    if (entry := self._outbox.get(timeout=TICK)) is None:
                        return
                    self._store.append(*entry)
                lines = filter(None, self._store.get("messages").splitlines())
                for line in list(lines)[len(self._messages) :]:
                    self._receive(line)

    def _receive(self, line: bytes) -> None:
        message = json.loads(line)
        if message["has_more"] and self._rank == 0:
            message["attachment"] = self._store.get(f"{message['kind']}/{message['from']}").decode()
        self._on_message(self, message)
        self._messages.append(message)
