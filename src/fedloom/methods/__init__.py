"""The built-in methods, by the names that experiment files use."""

from fedloom.engine.method import Method
from fedloom.methods.controls import Central, Local
from fedloom.methods.fedavg import FedAvg
from fedloom.methods.fedproto import FedProto
from fedloom.methods.gossip import Gossip
from fedloom.methods.hierfavg import HierFAvg

METHODS: dict[str, type[Method]] = {
    "fedavg": FedAvg,
    "local": Local,
    "central": Central,
    "hierfavg": HierFAvg,
    "gossip": Gossip,
    "fedproto": FedProto,
}
