"""What `describe` runs under secure aggregation: the columns of all clients together, from sums."""

from typing import Any, ClassVar

import numpy as np
import torch

from fedloom.data.profile import DIGITS, cells_of, variables
from fedloom.engine.contract import Collect, InputError, Method, Net, Node, Phase, State, Sum

NAME = "<pooled columns>"
BINS, _DEVIATIONS = 200, 5


class PooledColumns(Method):
    """One round counts each column's values. A second bins its numbers around their mean."""

    tasks = None
    needs_network = False
    repeats_sums: ClassVar[bool] = True

    totals = Sum()
    edges = Collect()

    def server_state(self, server: Node) -> State:
        return {"weights": server.model.initial}

    def round(self, net: Net) -> list[Phase]:
        if "counted" not in net.state:
            return [Phase(self.count, net.clients), Phase(self.keep, net.server, key="counted")]
        return [
            Phase(self.send_edges, net.server),
            Phase(self.count_in_bins, net.clients),
            Phase(self.keep, net.server, key="binned"),
        ]

    def count(self, client: Node) -> None:
        totals = []
        for variable, values in zip(
            variables(client.context.schema), _columns(client), strict=True
        ):
            known, kinds = values[~np.isnan(values)], range(len(variable.categories or DIGITS))
            counts = np.bincount(known[np.isin(known, kinds)].astype(int), minlength=len(kinds))
            sums = len(values), len(known), float(known.sum()), float(known @ known)
            totals.append((*sums, torch.from_numpy(counts)))
        client.send(self.totals, client.parent, totals)

    def send_edges(self, server: Node) -> None:
        ends = [moments(own) for own in server.state["counted"]]
        reach = [(m - _DEVIATIONS * (sd or 1), m + _DEVIATIONS * (sd or 1)) for m, sd in ends]
        server.state["reach"] = reach
        server.send(self.edges, server.children, reach)

    def count_in_bins(self, client: Node) -> None:
        pairs = zip(_columns(client), client.receive(self.edges), strict=True)
        counts = [np.histogram(v[~np.isnan(v)].clip(*ends), BINS, ends)[0] for v, ends in pairs]
        client.send(self.totals, client.parent, torch.from_numpy(np.stack(counts)))

    def keep(self, server: Node, key: str) -> None:
        if total := server.total(self.totals):
            server.state[key] = total.sum


def moments(counted: Any) -> tuple[float, float]:
    """The mean and the standard deviation of one column."""
    _, count, total, squares, _ = counted
    mean = total / max(1, count)
    return mean, (max(0.0, squares - total * mean) / max(1, count - 1)) ** 0.5


def _columns(client: Node) -> Any:
    if not any(part.order == "mask" for part in client.context.parts):
        raise InputError("secure_aggregation: exact counts leave a client only under its masks")
    return cells_of(client.data).T
