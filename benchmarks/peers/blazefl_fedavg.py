"""FedAvg in BlazeFL, with a thread for each core. It needs a free-threaded Python."""

import copy
import queue
import sys
import threading
from types import SimpleNamespace

import task
import torch
from blazefl.contrib import FedAvgBaseServerHandler, FedAvgDownlinkPackage, FedAvgUplinkPackage
from blazefl.core import ThreadPoolClientTrainer, deserialize_model
from torch import nn
from torch.nn import functional


class Clients(ThreadPoolClientTrainer[FedAvgUplinkPackage, FedAvgDownlinkPackage]):
    """BlazeFL's own FedAvg builds a model and a data loader for each client, which is slower."""

    def __init__(self, settings: task.Settings) -> None:
        self.num_parallels, self.device, self.device_count = task.cores(), "cpu", 0
        self.cache, self.stop_event, self._settings = [], threading.Event(), settings
        self._idle: queue.SimpleQueue[nn.Module] = queue.SimpleQueue()
        for _ in range(self.num_parallels):
            self._idle.put(copy.deepcopy(task.resident_model(settings)))
        # The data is read before the threads start, or each would read it.
        task.client_data(settings, 0)

    def worker(
        self, cid: int, device: str, payload: FedAvgDownlinkPackage, stop_event: threading.Event
    ) -> FedAvgUplinkPackage:
        model, size = self._idle.get(), self._settings.batch_size
        deserialize_model(model, payload.model_parameters)
        optimizer = torch.optim.SGD(model.parameters(), lr=self._settings.lr)
        images, labels = task.client_data(self._settings, cid)
        for x, y in zip(images.split(size), labels.split(size), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        flat = torch.cat([tensor.reshape(-1) for tensor in model.state_dict().values()])
        self._idle.put(model)
        return FedAvgUplinkPackage(cid, flat, len(labels))

    def uplink_package(self) -> list[FedAvgUplinkPackage]:
        packages, self.cache = self.cache, []
        return packages


def main() -> None:
    settings = task.parse_settings(__doc__)
    if sys._is_gil_enabled():
        raise SystemExit("BlazeFL is timed without the global interpreter lock.")
    torch.set_num_threads(1)
    # The server flattens its weights as views, so they must be in the usual order.
    model = copy.deepcopy(task.resident_model(settings)).to(memory_format=torch.contiguous_format)
    server = FedAvgBaseServerHandler(
        model_selector=SimpleNamespace(select_model=lambda _: model),
        model_name=settings.model,
        dataset=None,
        global_round=settings.rounds,
        num_clients=settings.clients,
        sample_ratio=min(1, (settings.clients_per_round + 0.5) / settings.clients),
        device="cpu",
        batch_size=settings.batch_size,
        seed=settings.seed,
    )
    clients, record = Clients(settings), task.Record(settings.out)
    while not server.is_stopped():
        clients.local_process(server.downlink_package(), server.sample_clients())
        for package in clients.uplink_package():
            server.load(package)
        record.end_round()
    record.finish(task.accuracy(model, settings))


if __name__ == "__main__":
    main()
