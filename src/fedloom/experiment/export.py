"""A model as a file: a program that runs without fedloom, or weights that `predict` reads."""

import io
import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedloom import usercode
from fedloom.data.dataset import task_of
from fedloom.data.schema import Schema
from fedloom.data.settings import DataSettings
from fedloom.engine.hooks import hook
from fedloom.engine.method import Method
from fedloom.engine.predictor import outline_of, rebuilt
from fedloom.errors import InputError
from fedloom.experiment.results import tensors_of
from fedloom.experiment.sealed import Damaged, read_sealed, sealed
from fedloom.experiment.settings import Experiment
from fedloom.experiment.threshold import Threshold
from fedloom.files import write_atomically
from fedloom.keys import Key, seeded
from fedloom.methods import METHODS
from fedloom.methods.hfedsn.masks import Masked, unpacked
from fedloom.models.catalogue import ModelSettings
from fedloom.models.model import Model
from fedloom.settings import parse
from fedloom.tasks.choice import TASKS, TaskSettings, chosen
from fedloom.tasks.task import Task

FORMAT = 5
"""Format 2 names a task of the user's own, 3 holds masks as counts, 4 a decision threshold, and 5
a model of text."""
_MARK = "fedloom_model_format"
_READING = {
    *("id", "image", "label", "time", "event", "missing", "separator", "decimal"),
    *("header", "header_line", "sheet", "encoding", "rename", "recode", "scale", "sites"),
    *("text", "response", "max_length"),
}
_WINDOWING = {"window", "group", "keep_together"}


@dataclass(frozen=True)
class TrainedModel:
    module: nn.Module
    schema: Schema
    data: DataSettings
    """How tables are read."""
    task: Task
    masked: Masked | None = None
    """The same model in its compact form, if it has one."""
    threshold: Threshold | None = None
    model: ModelSettings = field(default_factory=ModelSettings)
    """Which tokeniser and which base it has."""


class _Program(nn.Module):
    """Raw samples to the task's predictions."""

    mean: Tensor
    std: Tensor

    def __init__(self, trained: TrainedModel) -> None:
        super().__init__()
        schema = trained.schema
        self.network, self._columns, self._task = trained.module, schema.columns, trained.task
        self._keeps_types, self._threshold = schema.keeps_types, trained.threshold
        by_channel = (-1, *[1] * (len(schema.shape or ()) - 1))
        self.register_buffer("mean", torch.tensor(schema.mean).float().view(by_channel))
        self.register_buffer("std", torch.tensor(schema.std).float().view(by_channel))

    def forward(self, raw: Any) -> Any:
        output = self._output(raw)
        if self._threshold is None:
            return self._task.exported(output)
        return dict(self._task.decode(output)) | {"label": self._threshold.labels(output)}

    def _output(self, raw: Any) -> Any:
        x = raw if self._columns is None else self._features(raw)
        if self._keeps_types:
            return self.network(x if self._columns is None else x.long())
        x = (x - self.mean) / self.std
        return self.network(x if self._columns is None else x.nan_to_num())

    def _features(self, cells: Tensor) -> Tensor:
        features = []
        for cell, column in zip(cells.split(1, 1), self._columns or (), strict=True):
            if column.categories is not None:
                places = torch.arange(len(column.categories))
                features.append((cell == places.view(-1, *[1] * (cell.ndim - 2))).float())
            else:
                features += [cell, cell.isnan().float()][: 1 + column.gaps]
        return torch.cat(features, 1)


def export(trained: TrainedModel, experiment: Experiment, out: Path) -> Path:
    suffix = out.suffix.lower()
    if suffix not in (".safetensors", ".pt2"):
        raise InputError("--out: end it in .safetensors for the weights, or in .pt2 for a program")
    if suffix == ".pt2" and trained.schema.is_text:
        raise InputError("--out: a program cannot read text. End the name in .safetensors")
    if suffix == ".safetensors":
        content = _as_safetensors(trained, experiment)
    else:
        content = _traced(_Program(trained).eval(), trained.schema)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, content)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None
    return out


def _traced(program: nn.Module, schema: Schema) -> bytes:
    shape = schema.shape or ()
    shape = shape if schema.columns is None else (len(schema.columns), *shape[1:])
    ids, rows = schema.keeps_types and not schema.columns, {0: torch.export.Dim.DYNAMIC}
    fields = {
        name: torch.ones(2, *field.shape, dtype=getattr(torch, field.dtype))
        for name, field in (schema.fields or {}).items()
    }
    example = fields or torch.zeros(2, *shape, dtype=torch.int64 if ids else torch.float32)
    try:
        with warnings.catch_warnings():
            # PyTorch's recurrent layers list their own parameters again, which is harmless.
            warnings.filterwarnings("ignore", r"The tensor attributes? \S+\._flat_weights")
            exported = torch.export.export(
                program, (example,), dynamic_shapes=(dict.fromkeys(fields, rows) or rows,)
            )
    except Exception as error:
        raise InputError(
            f"torch.export cannot trace this model: {str(error).strip().splitlines()[0]}\n"
            "Export its weights instead, to a file that ends in .safetensors."
        ) from error
    # Stack traces would put this machine's paths into a file that is meant to be passed on.
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)
    file = io.BytesIO()
    torch.export.save(
        exported, file, extra_files={"schema.json": schema.model_dump_json(exclude_none=True)}
    )
    return file.getvalue()


def _as_safetensors(trained: TrainedModel, experiment: Experiment) -> bytes:
    model = experiment.model.model_dump(mode="json", exclude={"weights"}, exclude_none=True)
    reading = _READING | (_WINDOWING if trained.data.window else set())
    metadata = {
        _MARK: "1",
        "format": "pt",
        "schema": trained.schema.model_dump_json(exclude_none=True),
        "model": json.dumps(model | {"name": Path(model["name"]).name}),
        "data": trained.data.model_dump_json(include=reading, exclude_defaults=True),
    }
    if type(trained.task) not in TASKS.values():
        metadata |= {_MARK: "2", "task": trained.task.name}
    decides = trained.threshold and {_MARK: "4", "threshold": trained.threshold.model_dump_json()}
    decides = (decides or {}) | ({_MARK: "5"} if trained.schema.is_text else {})
    if (masked := trained.masked) is None:
        metadata["outline"] = json.dumps(outline_of(trained.module))
        if '"own"' in metadata["outline"] and experiment.method.name in METHODS:
            metadata["method"] = experiment.method.name
        return sealed(tensors_of(trained.module), metadata | decides)
    metadata |= {"mask_seed": str(masked.seed), "mask_gain": repr(masked.gain)}
    if masked.votes:
        metadata |= {_MARK: "3", "mask_votes": json.dumps(masked.votes)}
    return sealed(masked.packed(), metadata | decides)


def read_exported(
    path: Path, module: nn.Module | None, method: Method | None, given: Task | None
) -> TrainedModel:
    try:
        tensors, metadata = read_sealed(path)
        if int(metadata[_MARK]) > FORMAT:
            raise InputError(f"{path} was written by a later fedloom. Upgrade fedloom.")
        schema = parse(Schema, json.loads(metadata["schema"]), f"{path}: schema")
        data = parse(DataSettings, json.loads(metadata["data"]), f"{path}: data")
        settings = parse(ModelSettings, json.loads(metadata["model"]), f"{path}: model")
        stored = json.loads(metadata.get("threshold", "null"))
        threshold = None if stored is None else parse(Threshold, stored, f"{path}: threshold")
    except (KeyError, ValueError) as error:
        if isinstance(error, Damaged) and path.suffix.lower() == ".safetensors":
            raise InputError(f"{path} is damaged: {error}. Export it again.") from None
        raise InputError(
            f"{path} is neither a run folder nor a .safetensors file from `fedloom export`"
        ) from None
    if module is None and (usercode.names_a_file(settings.name) or settings.name.startswith("<")):
        raise InputError(
            f"{path} holds weights of your own network, {settings.name}, and no code. Predict "
            "from the run folder, or pass the module from Python as model=..."
        )
    task = task_of(schema, chosen(TaskSettings(), given))
    if task.name != (needed := metadata.get("task", task_of(schema).name)):
        raise InputError(
            f"{path} holds weights for the task {needed}, and no code. Predict from the run "
            "folder, or pass that task from Python as task=..."
        )
    shape, outputs = schema.shape or (), task.outputs
    with seeded(Key()):
        module = settings.build(shape, outputs, bool(task.vocabulary)) if module is None else module
        model = Model(module, shape, outputs, None, task, schema)
    try:
        if "mask_seed" in metadata:
            masks = {n: unpacked(bits, model.initial[n].shape) for n, bits in tensors.items()}
            votes = json.loads(metadata.get("mask_votes", "null"))
            masked = Masked(int(metadata["mask_seed"]), float(metadata["mask_gain"]), masks, votes)
            network = model.build(masked.weights())
            return TrainedModel(network, schema, data, task, masked, threshold)
        if method is None and metadata.get("method") in METHODS:
            method = METHODS[metadata["method"]]()
        if method is None and '"own"' in metadata["outline"]:
            raise InputError(
                f"{path} holds the tensors of your method's own predictor, and no code. Predict "
                "from the run folder, or pass the method from Python as method=..."
            )
        rebuild = hook(method or Method(), "rebuild")
        network = rebuilt(json.loads(metadata["outline"]), tensors, model, task, rebuild)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} does not fit the network: {error}") from None
    return TrainedModel(network, schema, data, task, threshold=threshold)
