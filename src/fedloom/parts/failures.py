"""Clients that are sent their mail, and never answer."""

from fedloom.engine.node import Node
from fedloom.engine.parts import Part


class Failures(Part):
    section = "failure_rate"
    forms = ("update", "weights", "other")

    rate: float

    def attends(self, node: Node) -> bool:
        return node.stage == "finish" or node.key("failure").uniform() >= self.rate
