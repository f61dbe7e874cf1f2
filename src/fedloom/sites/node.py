"""A site as a node of Flower's Fleet API. It fetches requests, and never an app."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flwr.proto import fleet_pb2 as fleet
from flwr.proto import heartbeat_pb2 as heartbeats
from flwr.proto import message_pb2 as messages

from fedloom.errors import InputError, RunError
from fedloom.sites import fleet as wire
from fedloom.sites.link import Broken, Link
from fedloom.sites.logbook import Logbook

_RETRY_SECONDS, _MOST_CHUNKS = 1, 2048


class Node:
    def __init__(self, link: Link, address: str, log: Logbook, note: Callable[[str], None]) -> None:
        self._link, self._address, self._log, self._note = link, address, log, note
        self._id = 0
        self._latest: tuple[str, bytes] = "", b""

    def serve(self, answer: Callable[[bytes], bytes]) -> None:
        """Until it is interrupted. Before it has ever connected, a wrong certificate ends it."""
        told, since = "", None
        try:
            while True:
                try:
                    self._id = self._id or self._activate()
                    if told or since is None:
                        self._beat()
                        self._connected(since)
                    told, since = "", time.monotonic()
                    self._serve_one(answer)
                    since = time.monotonic()
                except Broken as broken:
                    if broken.status == wire.REPLACED:
                        raise RunError(str(broken)) from None
                    if broken.subject == "certificate" and since is None:
                        raise InputError(str(broken)) from None
                    self._id *= not broken.status
                    if told != broken.subject:
                        lost = "The connection is lost. " * (since is not None and not told)
                        self._note(f"{lost}{broken} Trying again.")
                        self._log.add("disconnected", reason=str(broken))
                    told = broken.subject
                    time.sleep(_RETRY_SECONDS)
        except KeyboardInterrupt:
            if self._id and not told:
                with suppress(Broken):
                    request = fleet.DeactivateNodeRequest(node_id=self._id)
                    self._link.call("deactivate-node", request, fleet.DeactivateNodeResponse)
            raise

    def _activate(self) -> int:
        request = fleet.ActivateNodeRequest(
            public_key=self._link.public_key, heartbeat_interval=300
        )
        return int(self._link.call("activate-node", request, fleet.ActivateNodeResponse).node_id)

    def _connected(self, since: float | None) -> None:
        away = {} if since is None else {"away": f"{time.monotonic() - since:.0f} s"}
        self._log.add("connected", address=self._address, **away)
        again = f" again, after {away['away']}" if away else ""
        self._note(f"Connected to {self._address}{again}.")

    def _serve_one(self, answer: Callable[[bytes], bytes]) -> None:
        start = time.monotonic()
        pulled = self._call("pull-messages", fleet.PullMessagesRequest, fleet.PullMessagesResponse)
        for message, tree in zip(pulled.messages_list, pulled.message_object_trees, strict=False):
            id, kind = message.metadata.message_id, message.metadata.message_type
            if kind != wire.KIND or len(tree.children) > _MOST_CHUNKS:
                reason = f"it is a Flower app's message, of the type '{kind:.40}'"
                reason = "it is too large" if kind == wire.KIND else reason
                self._log.add("refusal", reason=reason)
                self._note(f"A message was refused: {reason}. Nothing of it was fetched.")
                continue
            # A reply that was cut off on its way is sent again, and not worked out again.
            if id != self._latest[0] and (request := self._fetched(tree)) is not None:
                with self._beating():
                    self._latest = id, answer(request)
            if id == self._latest[0]:
                self._send(*self._latest)
                return
        time.sleep(max(0, start + _RETRY_SECONDS - time.monotonic()))

    def _fetched(self, tree: Any) -> bytes | None:
        """``None`` if the run has withdrawn it."""
        chunks, kinds = [], (messages.PullObjectRequest, messages.PullObjectResponse)
        with self._beating():
            for child in tree.children:
                chunk = self._call("pull-object", *kinds, object_id=child.object_id)
                if not chunk.object_found:
                    return None
                chunks.append(chunk.object_content)
        return b"".join(chunks)

    def _send(self, id: str, reply: bytes) -> None:
        chunks = wire.chunks_of(reply)
        wanted = self._call(
            "push-messages",
            fleet.PushMessagesRequest,
            fleet.PushMessagesResponse,
            messages_list=[{"metadata": {"reply_to_message_id": id, "message_type": wire.KIND}}],
            message_object_trees=[wire.tree_of(id, (name for name, _ in chunks))],
        ).objects_to_push
        kinds = messages.PushObjectRequest, messages.PushObjectResponse
        with self._beating():
            for name, chunk in dict(chunks).items():
                fields = {"session_id": id, "object_id": name, "object_content": bytes(chunk)}
                if name in wanted and not self._call("push-object", *kinds, **fields).stored:
                    return

    def _beat(self) -> None:
        kinds = heartbeats.SendNodeHeartbeatRequest, heartbeats.SendNodeHeartbeatResponse
        self._call("send-node-heartbeat", *kinds, heartbeat_interval=300)

    @contextmanager
    def _beating(self) -> Iterator[None]:
        """During long work, the coordinator hears that the site is still there."""
        done = threading.Event()

        def beat() -> None:
            while not done.wait(wire.HEARTBEAT_SECONDS):
                with suppress(Broken):
                    self._beat()

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _call(self, name: str, request: Any, kind: Any, **fields: Any) -> Any:
        return self._link.call(name, request(node={"node_id": self._id}, **fields), kind)
