import json
import re
import socket
from pathlib import Path

import pytest
from consortium import PAPERS
from support import SMALL_FILE

import fedloom

pytestmark = [pytest.mark.remote, pytest.mark.xdist_group("ray")]
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def on_ray(processes):
    cluster = processes.python(ROOT / "benchmarks/cluster.py")
    cluster.says("Address: ")
    return "--runtime", "ray", "--address", re.search(r"Address: (\S+)", cluster.text)[1]


def fingerprints(folder):
    return {
        path.parent.relative_to(folder): json.loads(path.read_text())["fingerprint"]
        for path in folder.glob("runs/*/*/summary.json")
    }


def test_the_papers_methods_give_the_local_fingerprints(processes, on_ray, tmp_path):
    file, methods = tmp_path / "small.toml", [*PAPERS, "class-bias", "central"]
    file.write_text(SMALL_FILE.replace("rounds = 2", "rounds = 4"))
    options = "--methods", ",".join(methods), "--seeds", 1, "--out", tmp_path / "ray"
    ours = processes.fedloom("compare", file, *options, *on_ray)
    fedloom.compare(file, tmp_path / "local", methods=methods, seeds=1, workers=1, progress=False)
    ours.succeeds()
    assert len(fingerprints(tmp_path / "ray")) == len(methods)
    assert fingerprints(tmp_path / "ray") == fingerprints(tmp_path / "local")


def test_a_task_of_the_users_own_gives_the_local_result(processes, on_ray, tmp_path):
    file = tmp_path / "small.toml"
    file.write_text(f'{SMALL_FILE}[task]\nkind = "{ROOT / "examples" / "ordinal.py"}:Ordinal"\n')
    ours = processes.fedloom("run", file, "--out", tmp_path / "ray", *on_ray)
    local = fedloom.run(file, tmp_path / "local", workers=1, progress=False).summary
    ours.succeeds()
    for key in "fingerprint", "grade_error":
        assert fedloom.Run(tmp_path / "ray").summary[key] == local[key]


def test_a_users_part_runs_its_steps_on_the_workers(processes, on_ray, tmp_path):
    guide = (ROOT / "docs/guides/parts.md").read_text(encoding="utf-8")
    (tmp_path / "bounded.py").write_text(re.search(r"```python\n(# bounded.*?)```", guide, re.S)[1])
    part = '[[parts]]\nname = "bounded.py:Bounded"\nnorm = 0.01\n'
    (file := tmp_path / "small.toml").write_text(SMALL_FILE + part)
    ours = processes.fedloom("run", file, "--out", tmp_path / "ray", *on_ray)
    local = fedloom.run(file, tmp_path / "local", workers=1, progress=False).summary
    ours.succeeds()
    summary = fedloom.Run(tmp_path / "ray").summary
    assert (summary["fingerprint"], summary["clipped_updates"]) == (local["fingerprint"], 4 * 2)


NETWORK = """
from torch import nn
from sizes import WIDTH

class Net(nn.Sequential):
    def __init__(self, input_shape, outputs):
        super().__init__(
            nn.Conv2d(1, WIDTH, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36 * WIDTH, outputs)
        )
"""
DYING = """
import os, signal
from pathlib import Path
from fedloom.methods import METHODS

def dying(kind):
    class Dying(kind):
        def train(self, client):
            yield from super().train(client)
            if "RAY_RAYLET_PID" in os.environ:
                with open(Path(__file__).with_name("nodes"), "a") as nodes:
                    print(os.environ["RAY_RAYLET_PID"], file=nodes)
                mark = Path(__file__).with_name("killed-" + kind.__name__)
                if client.round == 2 and client.name == "1" and not mark.exists():
                    mark.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
    return Dying
"""


def test_own_files_reach_the_workers_and_a_killed_workers_share_is_redone(
    processes, on_ray, tmp_path
):
    classes = "".join(f"{name} = dying(METHODS['{name}'])\n" for name in PAPERS)
    for name, text in ("nets", NETWORK), ("sizes", "WIDTH = 3"), ("dying", DYING + classes):
        (tmp_path / f"{name}.py").write_text(text)
    text = SMALL_FILE.replace('"mlp"\nhidden = [16]', '"nets.py:Net"').replace("= 2\n", "= 4\n")
    variants = "".join(f'[variants.own-{n}]\nmethod.name = "dying.py:{n}"\n' for n in PAPERS)
    (file := tmp_path / "own.toml").write_text(text + variants)
    methods = [f"own-{name}" for name in PAPERS]
    options = "--methods", ",".join(methods), "--seeds", 1, "--out", tmp_path / "ray"
    ours = processes.fedloom("compare", file, *options, *on_ray)
    fedloom.compare(file, tmp_path / "local", methods=methods, seeds=1, workers=1, progress=False)
    assert "A Ray worker was lost" in ours.succeeds().text
    assert (
        len(list(tmp_path.glob("killed-*"))) == len(fingerprints(tmp_path / "ray")) == len(PAPERS)
    )
    assert fingerprints(tmp_path / "ray") == fingerprints(tmp_path / "local")
    assert len(set((tmp_path / "nodes").read_text().split())) == 2


MAPPED = """
import sys
import numpy as np
import fedloom
from fedloom.data.dataset import Dataset, Split
from fedloom.data.schema import Schema
from fedloom.methods.fedavg import FedAvg

class Checking(FedAvg):
    def train(self, client):
        address = client.data.stored()[0].ctypes.data
        for line in open("/proc/self/maps"):
            low, high = (int(end, 16) for end in line.split()[0].split("-"))
            assert not low <= address < high or "plasma" in line, line
        yield from super().train(client)

folder, address = sys.argv[1:]
np.save(f"{folder}/x.npy", np.random.default_rng(0).random((400, 1000), np.float32))
split = Split(np.load(f"{folder}/x.npy", mmap_mode="r"), np.arange(400) % 2)
data = Dataset(split, split, None, Schema(classes=("a", "b"), shape=(1000,)))
options = {"data": data, "method": Checking(), "runtime": "ray", "address": address}
fedloom.run({"rounds": 1}, f"{folder}/run", **options)
"""


def test_workers_read_mapped_data_from_the_nodes_shared_memory(processes, on_ray, tmp_path):
    (tmp_path / "mapped.py").write_text(MAPPED)
    processes.python(tmp_path / "mapped.py", tmp_path, on_ray[-1]).succeeds()


def test_a_zoo_has_the_local_models(processes, on_ray, tmp_path):
    (file := tmp_path / "small.toml").write_text(SMALL_FILE)
    ours = processes.fedloom("zoo", file, "--out", tmp_path / "ray", *on_ray)
    fedloom.zoo(file, tmp_path / "local", workers=1, progress=False)
    ours.succeeds()
    shards = [tmp_path / kind / "models/00000.safetensors" for kind in ("ray", "local")]
    assert shards[0].read_bytes() == shards[1].read_bytes()


def test_gpus_are_asked_of_the_cluster(processes, on_ray, tmp_path):
    (file := tmp_path / "small.toml").write_text(SMALL_FILE)
    ours = processes.fedloom("run", file, "--out", tmp_path / "run", "--device", "cuda", *on_ray)
    assert ours.wait(120) == 2 and "has no GPU" in ours.text


def test_a_port_that_is_not_rays_is_named(processes, tmp_path):
    (file := tmp_path / "small.toml").write_text(SMALL_FILE)
    with socket.create_server(("127.0.0.1", 0)) as other:
        options = "--runtime", "ray", "--address", f"127.0.0.1:{other.getsockname()[1]}"
        ours = processes.fedloom("run", file, "--out", tmp_path / "run", *options)
        assert ours.wait(90) == 2 and "cannot be joined" in ours.text


WATCHED = """
import os, sys
def watch(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo"):
        os.write(2, f"network: {event} {arguments}\\n".encode())
sys.addaudithook(watch)
import fedloom, psutil
class Watching(fedloom.FedAvg):
    def train(self, client):
        os.write(2, f"open: {psutil.Process().net_connections('inet')}\\n".encode())
        yield from super().train(client)
fedloom.run(sys.argv[1], sys.argv[2], method=Watching(), workers=2)
print("loaded:", sorted({"ray", "flwr"} & set(sys.modules)))
"""


def test_a_plain_run_opens_no_network_connection(processes, tmp_path):
    (file := tmp_path / "small.toml").write_text(SMALL_FILE)
    text = processes.python("-c", WATCHED, file, tmp_path / "run").succeeds().text
    assert "network:" not in text and "loaded: []" in text
    assert text.count("open: []") == text.count("open: ") == 8
