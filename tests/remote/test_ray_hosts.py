"""A Ray cluster of two hosts, with 5 ms between them."""

import re
import shlex
from pathlib import Path

import pytest
from network import closed_network, needs_root
from support import SMALL_FILE

import fedloom

pytestmark = [pytest.mark.remote, pytest.mark.xdist_group("ray"), needs_root]
SECOND_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

head, own = sys.argv[1:]
settings = {"num_cpus": 1, "object_store_memory": 100 << 20, "include_log_monitor": False}
node = Node(RayParams(gcs_address=head, node_ip_address=own, **settings), head=False)
print("Joined", flush=True)
signal.pause()
"""
"""`ray start` adds no node under the setting that keeps Ray from looking for a public address.
So this node starts as those of Ray's own `cluster_utils` do."""


def test_a_run_on_another_host_has_the_local_fingerprint(processes, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/guides/cluster.md").read_text(encoding="utf-8")
    (file := tmp_path / "small.toml").write_text(SMALL_FILE)
    with closed_network(["head", "other"], processes.folder, ["-d", "5"]) as network:
        head, here = network.address("head"), network.within("head")
        start = shlex.split(re.search(r"ray start --head.*", manual)[0].replace("10.0.0.1", head))
        sizes = "--num-cpus=0", f"--object-store-memory={100 << 20}", "--block"
        try:
            processes.script(*start, *sizes, within=here).says("Ray runtime started")
            addresses = f"{head}:6379", network.address("other")
            processes.python("-c", SECOND_NODE, *addresses, within=network.within("other")).says(
                "Joined"
            )
            place = "--runtime", "ray", "--address", addresses[0]
            processes.fedloom(
                "run", file, "--out", tmp_path / "ray", *place, within=here
            ).succeeds()
        finally:
            processes.close()
    local = fedloom.run(file, tmp_path / "local", workers=1, progress=False)
    assert fedloom.Run(tmp_path / "ray").summary["fingerprint"] == local.summary["fingerprint"]
