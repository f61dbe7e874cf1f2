"""The coordinator's web service: the Fleet API for sites, and on loopback the calls of its runs.

Flower's own SuperLink is not used, because its control API runs code for whoever reaches it.
"""

import secrets
from base64 import b64decode
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any

from flwr.common.constant import TIMESTAMP_HEADER
from flwr.proto import fleet_pb2 as fleet
from flwr.proto import heartbeat_pb2 as heartbeats
from flwr.proto import message_pb2 as messages
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from google.protobuf.message import DecodeError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from fedloom.sites import fleet as wire
from fedloom.sites.relay import Mailboxes

_CALLS: dict[str, Any] = {
    "activate-node": fleet.ActivateNodeRequest,
    "deactivate-node": fleet.DeactivateNodeRequest,
    "send-node-heartbeat": heartbeats.SendNodeHeartbeatRequest,
    "pull-messages": fleet.PullMessagesRequest,
    "pull-object": messages.PullObjectRequest,
    "push-messages": fleet.PushMessagesRequest,
    "push-object": messages.PushObjectRequest,
}
_LARGEST_CALL, _MOST_COMPLAINTS = wire.CHUNK + 1024, 2000
LOST, TOO_LARGE = 404, 413
"""The statuses of a request that is no longer known, and of a reply that was not taken."""


class Gateway:
    def __init__(self, control_port: int, token: str, record: Callable[..., object]) -> None:
        self.mail, self._record = Mailboxes(record), record
        self._control_port, self._token = control_port, token.encode()
        self._names: dict[bytes, str] = {}
        self._complaints: set[tuple[str, str]] = set()
        routes = {wire.path_of("{call}"): self._from_site, "/control/{call}": self._from_run}
        self.app = Starlette(
            routes=[Route(path, own, methods=["POST"]) for path, own in routes.items()],
            exception_handlers={ClientDisconnect: lambda *_: Response(status_code=400)},
        )

    def enrol(self, sites: Collection[str], names: dict[bytes, str]) -> None:
        """``names`` has each site by its public key, if that is known yet."""
        self._names = names
        self.mail.enrol(sites)

    async def _from_site(self, request: Request) -> Response:
        if (call := request.path_params["call"]) not in _CALLS:
            raise HTTPException(404)
        site = self._authenticated(request)
        if not 0 <= int(request.headers.get("content-length", -1)) <= _LARGEST_CALL:
            raise HTTPException(TOO_LARGE)
        if "transfer-encoding" in request.headers:
            raise HTTPException(411)
        try:
            asked = _CALLS[call].FromString(await request.body())
        except DecodeError:
            raise HTTPException(400) from None
        if site not in self.mail.boxes:
            raise HTTPException(wire.UNKNOWN_KEY)
        self.mail.boxes[site].version = request.headers.get(wire.VERSION_HEADER, "")[:60]
        answer = await self._answer(site, call, asked)
        return Response(answer.SerializeToString(), headers={wire.VERSION_HEADER: wire.OWN_VERSION})

    def _authenticated(self, request: Request) -> str:
        """As Flower's nodes do it: by signing the time."""
        headers, address = request.headers, request.client.host if request.client else ""
        try:
            key, stamp = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER]), headers[TIMESTAMP_HEADER]
            site, signature = self._names[key], b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
            ahead = (datetime.fromisoformat(stamp) - datetime.now(UTC)).total_seconds()
            if not verify_signature(bytes_to_public_key(key), stamp.encode(), signature):
                raise ValueError
        except (KeyError, ValueError, TypeError):
            self._complain("address", address, "its key is not that of a site")
            raise HTTPException(wire.UNKNOWN_KEY) from None
        if abs(ahead) > wire.CLOCK_SECONDS:
            self._complain("site", site, f"its clock is over {wire.CLOCK_SECONDS} s off")
            raise HTTPException(wire.WRONG_CLOCK)
        return site

    def _complain(self, kind: str, who: str, reason: str) -> None:
        """Once each, so that a stranger cannot fill the disk."""
        if (who, reason) not in self._complaints and len(self._complaints) < _MOST_COMPLAINTS:
            self._complaints.add((who, reason))
            self._record("turned away", **{kind: who}, reason=reason)

    async def _answer(self, site: str, call: str, asked: Any) -> Any:
        mail, box = self.mail, self.mail.boxes[site]
        if call == "activate-node":
            box.node = 1 + secrets.randbits(62)
            mail.heard(site)
            return fleet.ActivateNodeResponse(node_id=box.node)
        node = asked.node_id if call == "deactivate-node" else asked.node.node_id
        if call == "send-node-heartbeat" and not node:
            # A site's check, which must not disturb its running node.
            return heartbeats.SendNodeHeartbeatResponse(success=True)
        if not box.node or node != box.node:
            raise HTTPException(wire.REPLACED if box.node else wire.NOT_ACTIVE)
        mail.heard(site)
        match call:
            case "deactivate-node":
                mail.part(site, "it was stopped")
                return fleet.DeactivateNodeResponse()
            case "pull-messages":
                found = fleet.PullMessagesResponse()
                if each := await mail.next_for(site):
                    metadata = found.messages_list.add().metadata
                    metadata.message_id, metadata.message_type = each.id, wire.KIND
                    names = (name for name, _ in each.chunks)
                    found.message_object_trees.append(wire.tree_of(each.id, names))
                return found
            case "pull-object":
                chunk = mail.chunk(site, asked.object_id)
                there = chunk is not None
                return messages.PullObjectResponse(
                    object_found=there, object_available=there, object_content=chunk or b""
                )
            case "push-messages":
                if len(asked.messages_list) != 1 or len(asked.message_object_trees) != 1:
                    raise HTTPException(400)
                id = asked.messages_list[0].metadata.reply_to_message_id
                parts = [each.object_id for each in asked.message_object_trees[0].children]
                wanted = mail.announce(site, id, parts)
                return fleet.PushMessagesResponse(objects_to_push=wanted, session_id=id)
            case "push-object":
                stored = mail.receive(site, asked.session_id, asked.object_content)
                return messages.PushObjectResponse(stored=stored)
        return heartbeats.SendNodeHeartbeatResponse(success=True)

    async def _from_run(self, request: Request) -> Response:
        if tuple(request.scope["server"]) != ("127.0.0.1", self._control_port):
            raise HTTPException(404)
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not secrets.compare_digest(given.encode(), self._token):
            self._complain("address", "127.0.0.1", "it tried to submit a run without control.key")
            raise HTTPException(403)
        mail, query = self.mail, request.query_params
        match request.path_params["call"]:
            case "status":
                return JSONResponse(mail.status())
            case "push":
                data = await request.body()
                return JSONResponse(
                    mail.post(query["site"], query["run"], data, int(query["most"]))
                )
            case "settled":
                return JSONResponse(await mail.settled(await request.json(), 0.5))
            case "withdraw":
                return JSONResponse(len(mail.withdraw(await request.json())))
            case "take":
                for each in mail.withdraw([query["id"]]):
                    return Response(each.reply, TOO_LARGE if each.reply is None else 200)
        return Response(status_code=LOST)
