"""The Flower apps. They only carry bytes between Flower and a fedloom process on their machine.

Flower starts a process for each message. These import no PyTorch, and the data stays loaded in the
process behind the door, which is a Unix socket in a folder that only its owner can open.
"""

import json
from contextlib import suppress
from multiprocessing.connection import Client, Connection

from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

server, client = ServerApp(), ClientApp()


@client.train()
def answer(message: Message, context: Context) -> Message:
    with Client(str(context.node_config["door"]), "AF_UNIX") as door:
        door.send_bytes(_content(message))
        return Message(_record(door.recv_bytes()), reply_to=message)


@server.main()
def relay(grid: Grid, context: Context) -> None:
    """It ends when the coordinator does, however that ends."""
    with suppress(EOFError, ConnectionError), Client(str(context.run_config["door"])) as door:
        while True:
            _serve(grid, door, *json.loads(door.recv_bytes()))


def _serve(grid: Grid, door: Connection, verb: str, subject: int | str = 0, ttl: float = 0) -> None:
    result: object = None
    content = b""
    if verb == "nodes":
        result = {node.public_key.decode(): node.node_id for node in grid.get_nodes()}
    elif verb == "push":
        message = Message(_record(door.recv_bytes()), int(subject), "train", ttl=ttl)
        result = next(iter(grid.push_messages([message])), None)
    else:
        try:
            for reply in grid.pull_messages([str(subject)]):
                result, content = reply.metadata.src_node_id, _content(reply)
        except Exception:
            # An error in place of a reply, or one that a site has malformed, must end nothing.
            result = 0
    door.send_bytes(json.dumps(result).encode())
    door.send_bytes(content)


def _record(data: bytes) -> RecordDict:
    """Flower cuts an array into chunks, as it does no other kind of record."""
    array = Array(dtype="uint8", shape=(len(data),), stype="bytes", data=data)
    return RecordDict({"fedloom": ArrayRecord({"bytes": array})})


def _content(message: Message) -> bytes:
    return message.content.array_records["fedloom"]["bytes"].data
