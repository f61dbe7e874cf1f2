"""What a finished run leaves, and reading it back."""

import json
import os
from collections.abc import Container
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch

from fedloom.engine.net import Net
from fedloom.engine.outputs import report_of
from fedloom.engine.rounds import Engine
from fedloom.engine.topology import SERVER
from fedloom.errors import InputError
from fedloom.evaluation.agreement import describe_graph
from fedloom.evaluation.evaluator import Evaluator
from fedloom.evaluation.overlays import overlays
from fedloom.evaluation.predictors import owners
from fedloom.evaluation.roles import role_of
from fedloom.evaluation.scores import Scores
from fedloom.evaluation.scoring import Held
from fedloom.evaluation.threshold import decisions
from fedloom.experiment.checkpoints import Notebook
from fedloom.experiment.clock import time_results
from fedloom.experiment.description.writing import site_checks
from fedloom.experiment.folder import REBUILD, RECEIPT
from fedloom.experiment.inventory import Inventory
from fedloom.experiment.links import transfer_seconds
from fedloom.experiment.settings import Experiment
from fedloom.experiment.statement import statement
from fedloom.files import as_json
from fedloom.keys import seeded
from fedloom.notebook import Reported
from fedloom.tasks.metric import Metrics
from fedloom.tasks.task import Task
from fedloom.training.plan import summary_of

if TYPE_CHECKING:
    import pandas

_MOST_DETAILED = 10_000
"""With more clients, ``details.json`` has only the headline metric of each."""
LOST = "Its lines cannot be rebuilt. Restore it from a copy, or train again with --restart."


@dataclass(frozen=True, init=False)
class Run(Reported):
    """A finished run, as its folder has it. Each file is checked when it is first read."""

    path: Path

    def __init__(self, path: Path | str) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"Run takes the path of a run folder, not {type(path).__name__}")
        object.__setattr__(self, "path", Path(path))

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The content of ``summary.json``."""
        return dict(json.loads(self._read("summary.json")))

    @cached_property
    def details(self) -> dict[str, Any]:
        """The confusion matrix, and metrics for each client and node."""
        return dict(json.loads(self._read("details.json")))

    @property
    def receipt(self) -> dict[str, Any] | None:
        """For a run that `forget` wrote, the content of ``receipt.json``."""
        written = RECEIPT in Inventory(self.path).sums
        return dict(json.loads(self._read(RECEIPT))) if written else None

    @cached_property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of ``metrics.jsonl``."""
        try:
            return [json.loads(line) for line in self._read("metrics.jsonl", LOST).splitlines()]
        except ValueError:
            raise InputError(f"{self.path / 'metrics.jsonl'} is damaged. {LOST}") from None

    def clients(self) -> "pandas.DataFrame":
        """A row for each client: its name, training ``samples``, metrics, and bytes.

        A metric is of the client's model on data like its own, and NaN where it is unknown.
        Sites also have ``test_samples``, a ``warning``, and 95% limits such as ``auc_low``.
        """
        import pandas

        details, names = self.details, self.details["clients"]
        columns = {"client": names, "samples": details["sizes"]}
        for key, values in details.items():
            if key.startswith("client_") and isinstance(values, dict):
                known = pandas.Series([values.get(name) for name in names], dtype=float)
                columns[key.removeprefix("client_")] = known
        if by_site := self.summary.get("by_site"):
            own = _site_columns(by_site, names)
            columns |= {key: values for key, values in own.items() if key not in columns}
        traffic = [details["bytes_by_node"].get(name, {}) for name in names]
        for way in "sent", "received":
            columns[f"bytes_{way}"] = [each.get(way, 0) for each in traffic]
        return pandas.DataFrame(columns)

    def _read(self, name: str, remedy: str = REBUILD) -> bytes:
        files = Inventory(self.path)
        if not (self.path / name).is_file() and not files.sums.get(name):
            if not (self.path / "run.json").is_file():
                raise InputError(
                    f"{self.path} is not a run folder. Give the --out of `fedloom run`."
                )
            if not (self.path / "summary.json").is_file():
                raise InputError(
                    f"The run in {self.path} has not finished. Run it again to resume it."
                )
        files.require([name], remedy)
        return (self.path / name).read_bytes()


def _site_columns(by_site: dict[str, Any], names: list[str]) -> dict[str, Any]:
    sites, unknown = [by_site["sites"].get(name, {}) for name in names], float("nan")
    columns: dict[str, Any] = {"test_samples": [site.get("samples", 0) for site in sites]}
    for metric in by_site["pooled"]["metrics"]:
        for key, suffix in ("value", ""), ("low", "_low"), ("high", "_high"):
            values = (site.get("metrics", {}).get(metric, {}).get(key) for site in sites)
            columns[metric + suffix] = [unknown if value is None else value for value in values]
    flagged = {warning["site"] for warning in by_site["warnings"]}
    return columns | {"warning": [name in flagged for name in names]}


def reserved(task: Task) -> set[str]:
    """Keys of ``metrics.jsonl`` that only some lines have."""
    return {*task.directions, f"local_{task.headline}", "stage", "left_out", "missed", "unscored"}


def headline(scores: dict[Held, Scores], keys: Container[str] | None = None) -> Metrics:
    """The test metrics under their own names, and the validation metrics under a prefix."""
    return {
        (key if held == "test" else f"{held}_{key}"): value
        for held, each in scores.items()
        for key, value in (each.metrics | each.persistence).items()
        if value is not None and (keys is None or key in keys)
        if not isinstance(value, float) or abs(value) < float("inf")
    }


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The state dict as safetensors needs it: contiguous, and sharing no memory."""
    tensors = module.state_dict().items()
    return {name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors}


def write_results(
    path: Path,
    engine: Engine,
    evaluator: Evaluator,
    scores: dict[Held, Scores],
    notebook: Notebook,
    notes: list[str],
    experiment: Experiment,
) -> list[str]:
    """Returns the ``notes``, with those of the method's report."""
    world, progress, test = engine.world, engine.progress, scores["test"]
    task, links = world.dataset.task, experiment.links
    files: dict[str, bytes | str] = {}
    if not world.method.personal:
        tensors = tensors_of(owners(world, progress, ())[0].predictor(world))
        files["model.safetensors"] = safetensors.torch.save(tensors)
    last = Net(world, world.clock(progress.rounds)[0], progress.states.get(SERVER))
    last.results = {"predictor": test.metrics} | test.further
    last.spent = progress.spent
    last.planted, last.example = world.clients.planted, lambda: evaluator.example(progress)
    with seeded(world.key("exhibits")):
        report = report_of(world, last, progress.rounds)
    timed = time_results(world, engine.timeline) if engine.timeline else ({}, {}, [])
    described = task.describe(test.stats)
    detailed = [task.headline, *(test.local if len(test.clients) <= _MOST_DETAILED else ())]
    details = {
        "schema": world.dataset.schema.model_dump(mode="json", exclude_none=True),
        "clients": world.clients.names,
        "roster": world.clients.everyone,
        **evaluator.holdings(),
        **{f"client_{metric}": test.by_client(metric) for metric in detailed},
        **described[1],
        **({} if experiment.evaluate.overlays is False else overlays(world, progress)),
        "bytes_by_tier": engine.ledger.by_tier(),
        "bytes_by_node": engine.ledger.by_node(),
        **timed[1],
        "panels": list(map(asdict, report.panels)),
    }
    if world.topology.neighbours and world.method.personal:
        [peer] = owners(world, replace(progress, states={}), world.clients.names[:1])
        details["graph"] = describe_graph(world, peer, progress.rounds)
    files["details.json"] = json.dumps(details)
    summary: dict[str, Any] = {
        "rounds": progress.rounds,
        "task": task.name,
        "metric": experiment.evaluate.metric,
        "higher_is_better": task.directions,
        **headline(scores),
        **described[0],
        **decisions(experiment.evaluate, world, scores),
        **site_checks(experiment, world.dataset, world.clients),
        "measures": test.measures,
        **timed[0],
        **report.summary,
        **({"done": True} if engine.done else {}),
        "local_accuracy_source": test.local_source,
        "classes": world.dataset.classes,
        **({"targets": task.targets} if task.targets else {}),
        "personal": world.method.personal,
        "role": "personalised" if world.personalises else role_of(world.method),
        "bytes": engine.ledger.totals(),
        "evaluation_bytes": notebook.evaluation_bytes,
        "fingerprint": evaluator.fingerprint(progress),
        **summary_of(progress.trainers),
        "device": engine.runtime.device,
        "seconds": notebook.seconds,
        "parameters": sum(world.model.initial[name].numel() for name in world.model.parameters),
        "clients": len(world.clients.names),
        "empty_clients": len(world.clients.empty),
        "left_out": notebook.left_out,
        "scaling": "computed from all clients" if world.shared_influence else "fixed",
        "notes": (notes := [*notes, *timed[2], *report.notes]),
    }
    if engine.exhausted:
        summary["budget_spent"] = True
    if experiment.secure_aggregation:
        summary["secure_aggregation"]["withheld"] = notebook.withheld
    if world.guards:
        summary["privacy_statement"] = statement(experiment, world, summary)
    if (relayed := engine.ledger.relayed())["total"]:
        summary |= {"relayed_bytes": relayed, "missed": notebook.missed, "unscored": test.missed}
    if links is not None and not engine.timeline and "ledger.jsonl" not in notebook.lost:
        summary["transfer_seconds"] = transfer_seconds(path / "ledger.jsonl", world.topology, links)
    # It is written last, because it marks the run as finished.
    Inventory(path).write(files | {"summary.json": as_json(summary)})
    return notes
