"""A Ray cluster of two nodes on loopback, with a core each.

It runs the fedloom command that follows on the cluster. With none, it prints its address and waits.
"""

import signal
import subprocess
import sys

from peers import offline

if __name__ == "__main__":
    offline.require()

    from ray.cluster_utils import Cluster

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    node = {"num_cpus": 1, "object_store_memory": 500 << 20}
    cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    cluster.add_node(**node)
    print(f"Address: {cluster.address}", flush=True)
    if not sys.argv[1:]:
        signal.pause()
    sys.exit(subprocess.call([*sys.argv[1:], "--runtime", "ray", "--address", cluster.address]))
