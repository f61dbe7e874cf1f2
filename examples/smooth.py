"""FedAvg whose clients smooth their labels towards the classes that they lack."""

import torch.nn.functional as F

from fedloom import Collect, Fit, Method, Phase, Sum


class Smooth(Method):
    share: float = 0.1

    model = Collect("weights")
    update = Sum("update")

    def server_state(self, server):
        return {"weights": server.model.initial}

    def round(self, net):
        cohort = net.cohort()
        send = Phase(self.broadcast, net.server, to=cohort)
        return [send, Phase(self.train, cohort), Phase(self.aggregate, net.server)]

    def broadcast(self, server, to):
        server.send(self.model, to, server.state["weights"])

    def train(self, client):
        start, rare = client.receive(self.model), 1 / (1 + client.data.class_counts())
        trained = yield Fit(start, client.data, loss=self.loss, given={"rare": rare / rare.sum()})
        client.send(self.update, client.parent, trained.weights - start, weight=len(client.data))

    def loss(self, model, batch, rare):
        log_p = model(batch.x).log_softmax(1)
        smooth = -(log_p * rare).sum(1).mean()
        return (1 - self.share) * F.nll_loss(log_p, batch.y) + self.share * smooth

    def aggregate(self, server):
        if updates := server.total(self.update):
            server.state["weights"] += updates.mean
