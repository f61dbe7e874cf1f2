"""Methods that train FedAvg's model, and a whole model of each client's own beside it."""

from typing import Annotated, Any, ClassVar

from pydantic import Field, NonNegativeFloat
from torch import nn

from fedloom.engine.contract import Fit, InputError, Model, Net, Node, Phase, Step, TrainSettings
from fedloom.methods.fedavg import FedAvg

Epochs = Annotated[int, Field(gt=0, le=100_000)]


class Personalised(FedAvg):
    """FedAvg in which a client predicts with the ``weights`` of its own state."""

    personal = True

    def publish(self, server: Node) -> Any:
        return server.state["weights"]

    def predictor(self, node: Node) -> nn.Module:
        """A client that has no model of its own yet uses the server's."""
        return node.model.build(node.state.get("weights", node.published))


class Ditto(Personalised):
    """Each client also trains a model of its own, pulled to the server's (Li et al., 2021)."""

    strength: NonNegativeFloat = 0.1
    """Lambda: the personalised model's loss adds lambda / 2 * |own - server's|^2."""

    def train(self, client: Node) -> Step:
        start = client.receive(self.model)
        yield from super().train(client)
        own = client.state.get("weights", start)
        personal = yield Fit(own, client.data, anchor=start, pull=self.strength)
        client.state["weights"] = personal.weights


class FedAvgFinetune(Personalised):
    """FedAvg, after whose last round every client trains the model on its own data."""

    afterwards: ClassVar[tuple[str, ...]] = ("epochs",)

    epochs: Epochs = 1
    """Epochs of fine-tuning, at train.lr with no schedule."""

    def finish(self, net: Net) -> list[Phase]:
        return [Phase(self.broadcast, net.server, to=net.clients), Phase(self.tune, net.clients)]

    def tune(self, client: Node) -> Step:
        start = client.model.initial | client.receive(self.model)
        tuned = yield Fit(start, client.data, train=self._tuning(client.train))
        client.state["weights"] = tuned.weights

    def _tuning(self, train: TrainSettings) -> dict[str, Any]:
        return {"epochs": self.epochs}


class FedBABU(FedAvgFinetune):
    """Only the body trains, under a fixed head. Then clients fine-tune both (Oh et al., 2022)."""

    afterwards = ("epochs", "lr_factor")

    epochs: Epochs = 5
    """Epochs of fine-tuning, with no schedule."""
    lr_factor: NonNegativeFloat = 0.01
    """Fine-tuning's rate is train.lr times this. The authors' schedule ends at a hundredth."""

    def _tuning(self, train: TrainSettings) -> dict[str, Any]:
        return {"epochs": self.epochs, "lr": train.lr * self.lr_factor}

    def shared(self, model: Model) -> tuple[str, ...]:
        return tuple(name for name in model.initial if name in model.body or name in model.buffers)

    def check(self, model: Model, train: TrainSettings) -> None:
        if model.head_layer is None or set(model.body).isdisjoint(model.parameters):
            raise InputError("model.head: fedbabu needs a head, and a body that is not all frozen")
