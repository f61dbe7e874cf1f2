"""The studies, by the names that ``fedloom reproduce`` takes."""

from fedloom.studies.papers.baselines import BASELINES
from fedloom.studies.papers.drdfl import DRDFL
from fedloom.studies.papers.fedfbd import FEDFBD
from fedloom.studies.papers.flamby import FLAMBY
from fedloom.studies.papers.hfedsn import HFEDSN
from fedloom.studies.papers.modelnet import MODELNET
from fedloom.studies.papers.pkd import PKD
from fedloom.studies.papers.pretrained import PRETRAINED
from fedloom.studies.papers.privacy import PRIVACY
from fedloom.studies.papers.time import TIME
from fedloom.studies.study import Study

STUDIES: dict[str, Study] = {
    "baselines": BASELINES,
    "hfedsn": HFEDSN,
    "drdfl": DRDFL,
    "fedfbd": FEDFBD,
    "pkd": PKD,
    "modelnet": MODELNET,
    "flamby": FLAMBY,
    "pretrained": PRETRAINED,
    "privacy": PRIVACY,
    "time": TIME,
}
