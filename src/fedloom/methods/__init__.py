"""The built-in methods, by the names that experiment files use."""

from fedloom.engine.contract import Method
from fedloom.methods.apfl import APFL
from fedloom.methods.asynchronous import FedAsync, FedBuff
from fedloom.methods.class_bias import ClassBias
from fedloom.methods.class_means import ClassMeans, LocalLDA
from fedloom.methods.clustered import IFCA, FedGraph
from fedloom.methods.controls import Central, Local
from fedloom.methods.cyclic import Cyclic
from fedloom.methods.decentralised import DFedPGP, DisPFL
from fedloom.methods.drdfl import DRDFL
from fedloom.methods.drift import FedNova, FedProx, FedPVR, Scaffold
from fedloom.methods.exact import GLM, Cox
from fedloom.methods.fedala import FedALA
from fedloom.methods.fedavg import FedAvg
from fedloom.methods.feddyn import FedDyn
from fedloom.methods.fedfbd import FedFBD, SealedFedFBD
from fedloom.methods.fedlc import FedLC
from fedloom.methods.fedopt import FedAdagrad, FedAdam, FedAvgM, FedYogi
from fedloom.methods.fedproto import FedProto
from fedloom.methods.fedrod import FedRoD
from fedloom.methods.fedrs import FedRS
from fedloom.methods.fedsam import FedSAM
from fedloom.methods.gossip import Gossip, GossipPrior
from fedloom.methods.hfedsn import HFedSN, HFedSNCounts, HFedSNMean
from fedloom.methods.hierarchical import FedCams, HierFedPer, HierTopK
from fedloom.methods.hierfavg import HierFAvg
from fedloom.methods.label_prior import LabelPrior
from fedloom.methods.lora import FedExLoRA, FedSALoRA, FFALoRA
from fedloom.methods.moon import MOON
from fedloom.methods.partial import FedBN, FedPer, FedRep
from fedloom.methods.personalised import Ditto, FedAvgFinetune, FedBABU, Personalised
from fedloom.methods.pfedme import PFedMe
from fedloom.methods.pkd import PKD
from fedloom.methods.weighted import Focal, Reweighted

METHODS: dict[str, type[Method]] = {
    "fedavg": FedAvg,
    "local": Local,
    "central": Central,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "fednova": FedNova,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedadagrad": FedAdagrad,
    "fedrs": FedRS,
    "fedlc": FedLC,
    "fedpvr": FedPVR,
    "feddyn": FedDyn,
    "moon": MOON,
    "fedsam": FedSAM,
    "cyclic": Cyclic,
    "fedbuff": FedBuff,
    "fedasync": FedAsync,
    "fedper": FedPer,
    "fedrep": FedRep,
    "fedbn": FedBN,
    "ditto": Ditto,
    "fedavg-finetune": FedAvgFinetune,
    "pfedme": PFedMe,
    "apfl": APFL,
    "fedala": FedALA,
    "fedbabu": FedBABU,
    "fedrod": FedRoD,
    "ffa-lora": FFALoRA,
    "fedsa-lora": FedSALoRA,
    "fedex-lora": FedExLoRA,
    "hierfavg": HierFAvg,
    "hier-fedper": HierFedPer,
    "hier-topk": HierTopK,
    "fedcams": FedCams,
    "hfedsn": HFedSN,
    "hfedsn-counts": HFedSNCounts,
    "hfedsn-mean": HFedSNMean,
    "gossip": Gossip,
    "gossip-prior": GossipPrior,
    "dispfl": DisPFL,
    "dfedpgp": DFedPGP,
    "drdfl": DRDFL,
    "fedfbd": FedFBD,
    "fedfbd-sealed": SealedFedFBD,
    "pkd": PKD,
    "class-bias": ClassBias,
    "focal": Focal,
    "reweighted": Reweighted,
    "label-prior": LabelPrior,
    "class-means": ClassMeans,
    "local-lda": LocalLDA,
    "fedgraph": FedGraph,
    "ifca": IFCA,
    "fedproto": FedProto,
    "glm": GLM,
    "cox": Cox,
}
__all__ = sorted([Personalised.__name__, *(kind.__name__ for kind in METHODS.values())])
