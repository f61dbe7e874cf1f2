"""Each command as one Python call."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from torch import nn

from fedloom.engine.method import Method
from fedloom.experiment import export as exporting
from fedloom.experiment import predict as predicting
from fedloom.experiment.assemble import Given, assemble
from fedloom.experiment.file import ExperimentLike, read_experiment
from fedloom.experiment.observer import Observer
from fedloom.experiment.reopen import reopen
from fedloom.experiment.results import Run
from fedloom.experiment.runner import execute
from fedloom.experiment.split import Partition, write_partition
from fedloom.experiment.starter import write_starter
from fedloom.report.progress import ProgressDisplay

_DEMO = {
    "rounds": 30,
    "data": {"source": "digits"},
    "partition": {"kind": "dirichlet", "clients": 10, "alpha": 0.5},
    "model": {"name": "mlp"},
    "train": {"lr": 0.1, "batch_size": 10},
}


def run(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    overrides: Mapping[str, Any] | None = None,
    data: object = None,
    model: nn.Module | None = None,
    method: Method | None = None,
    workers: int | None = None,
    device: str = "auto",
    restart: bool = False,
    progress: bool = True,
) -> Run:
    """Train, or resume the run that is in ``out``.

    ``experiment`` is a file's path, a dict of the same keys, or an `Experiment`. ``overrides`` has
    dotted keys, as in ``{"train.lr": 0.01}``. ``data``, ``model`` and ``method`` take the place
    of the settings that name them, and are left unchanged.

    Raises `InputError` for a mistake in the input, and `RunError` for a run that could not go on.
    """
    settings = read_experiment(experiment, overrides)
    assembly = assemble(settings, Given(data, model, method), device)
    with closing(ProgressDisplay()) as display:
        finished = execute(
            assembly, Path(out), display if progress else Observer(), workers, restart
        )
    if not (finished.path / "report.html").exists():
        # Matplotlib is slow to import, and must not delay the first round.
        from fedloom.report.page import write_report

        write_report(finished)
    return finished


def init(
    data: Path | str,
    out: Path | str = "experiment.toml",
    *,
    overrides: Mapping[str, Any] | None = None,
) -> str:
    """Write a commented experiment file that suits the data. Returns a description of the data."""
    source = str(data.absolute()) if isinstance(data, Path) else data
    return write_starter(source, Path(out), overrides or {})


def partition(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    overrides: Mapping[str, Any] | None = None,
    data: object = None,
) -> Partition:
    """Split the data as `run` would, and measure and draw the split."""
    from fedloom.report.split import draw_partition

    split = write_partition(read_experiment(experiment, overrides), data, Path(out))
    draw_partition(split)
    return split


def predict(
    run: Run | Path | str,
    inputs: object,
    *,
    client: str | int | None = None,
    model: nn.Module | None = None,
    method: Method | None = None,
) -> predicting.Predictions:
    """Label raw samples: a path, an array, a DataFrame or a data set.

    ``model`` and ``method`` are needed only if the run was given them as objects.
    """
    reopened = reopen(_folder(run), Given(None, model, method))
    return predicting.predict(reopened, Path(inputs) if isinstance(inputs, str) else inputs, client)


def export(
    run: Run | Path | str,
    out: Path | str,
    *,
    client: str | int | None = None,
    model: nn.Module | None = None,
    method: Method | None = None,
) -> Path:
    """Write the weights (``.safetensors``), or a program with its preprocessing (``.pt2``)."""
    return exporting.export(reopen(_folder(run), Given(None, model, method)), Path(out), client)


def _folder(run: Run | Path | str) -> Path:
    return run.path if isinstance(run, Run) else Path(run)


def demo(out: Path | str = "runs/demo", *, progress: bool = True) -> Run:
    """FedAvg on the digits that come with scikit-learn. Nothing is downloaded."""
    return run(_DEMO, out, progress=progress)
