"""Fed-FBD (Chen and McMillan, arXiv 2606.12679): a warehouse of blocks that are never averaged."""

from fedloom.methods.fedfbd.method import FedFBD as FedFBD
from fedloom.methods.fedfbd.method import SealedFedFBD as SealedFedFBD
