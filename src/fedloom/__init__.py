"""A federated-learning workbench. The names here are its public interface.

They are imported on first use, so that the command line answers without loading PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedloom.api import audit as audit
    from fedloom.api import compare as compare
    from fedloom.api import demo as demo
    from fedloom.api import describe as describe
    from fedloom.api import export as export
    from fedloom.api import forget as forget
    from fedloom.api import init as init
    from fedloom.api import partition as partition
    from fedloom.api import predict as predict
    from fedloom.api import reproduce as reproduce
    from fedloom.api import run as run
    from fedloom.api import write_report as write_report
    from fedloom.api import zoo as zoo
    from fedloom.conformance import check_method as check_method
    from fedloom.deploying import approve as approve
    from fedloom.deploying import deploy as deploy
    from fedloom.deploying import log as log
    from fedloom.deploying import serve as serve
    from fedloom.deploying import status as status
    from fedloom.engine.contract import *  # noqa: F403
    from fedloom.errors import RunError as RunError
    from fedloom.experiment.predict import Predictions as Predictions
    from fedloom.experiment.results import Run as Run
    from fedloom.experiment.settings import Experiment as Experiment
    from fedloom.listing import catalogue as catalogue
    from fedloom.methods.fedavg import FedAvg as FedAvg
    from fedloom.studies.comparison import Comparison as Comparison
    from fedloom.zoos.reader import Zoo as Zoo
else:
    _EXPORTS = {
        "api": "audit compare demo describe export forget init partition predict "
        "reproduce run write_report zoo",
        "conformance": "check_method",
        "deploying": "approve deploy log serve status",
        "engine.contract": "Alternative Batch BoundModel Collect Context Fit Forgotten Forward "
        "Gradient Key Message Method Metric Model Net Node Packed Panel Part Phase Predictor "
        "Report Samples Sparse Stage State Step Stored Sum Task Total Trained TrainSettings "
        "Uploads Weights",
        "errors": "InputError RunError",
        "listing": "catalogue",
        "experiment.predict": "Predictions",
        "experiment.results": "Run",
        "experiment.settings": "Experiment",
        "methods.fedavg": "FedAvg",
        "studies.comparison": "Comparison",
        "zoos.reader": "Zoo",
    }
    _HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'fedloom' has no attribute '{name}'")
        return getattr(import_module(f"fedloom.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
