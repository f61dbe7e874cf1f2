"""Predictions for new samples, from a finished run."""

import csv
import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
from numpy.typing import NDArray

from fedloom.data.dataset import Split
from fedloom.data.ranges import out_of_range
from fedloom.data.samples import Samples
from fedloom.data.unlabelled import Unlabelled, read_unlabelled
from fedloom.embeddings.vectors import features
from fedloom.errors import InputError
from fedloom.experiment.encoding import encoded_inputs
from fedloom.experiment.export import TrainedModel
from fedloom.experiment.generation import generate
from fedloom.experiment.masks import mask_of, write_masks
from fedloom.files import spreadsheet_text
from fedloom.keys import Key, seeded
from fedloom.models.ids import check_ids
from fedloom.tasks.task import pixel_counts
from fedloom.training.reference import forward_batch


@dataclass(frozen=True)
class Predictions:
    """What a model predicts for new samples, in their order."""

    ids: list[str]
    """File names, a table's ids, or row numbers from 0."""
    labels: list[str]
    """In a multi-label task, the labels above one half, joined by ``|``. Empty without classes."""
    probabilities: NDArray[np.float32]
    """A row for each sample and a column for each class. It has none if the task gives none."""
    classes: tuple[str, ...]
    notes: tuple[str, ...]
    """Warnings about the inputs."""
    columns: dict[str, Any] = field(default_factory=dict)
    """All that the task predicts, by name. In regression, an array for each target. A language
    model has its ``response``."""
    masks: list[NDArray[np.uint8]] = field(default_factory=list)
    """In segmentation, each image's class numbers, at its own height and width."""

    def write_csv(self, file: TextIO) -> None:
        """Write a row for each sample, as `fedloom predict` does."""
        cells = {name: map(_cell, values) for name, values in self.columns.items()}
        cells |= {"label": map(_cell, self.labels)} if self.labels else {}
        for name, values in zip(self.classes, self.probabilities.T, strict=False):
            cells[f"p_{name}"] = map("{:.6g}".format, values)
        file.write(_csv_row(["id", *map(spreadsheet_text, cells)]))
        for row in zip(map(_cell, self.ids), *cells.values(), strict=True):
            file.write(_csv_row(list(row)))


def _cell(value: Any) -> str:
    """A number keeps all its digits."""
    return spreadsheet_text(value) if isinstance(value, str) else str(value)


def _csv_row(cells: list[str]) -> str:
    # The writer quotes only the line breaks that its own terminator has, so that must have both.
    csv.writer(line := io.StringIO(), lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def predict(
    trained: TrainedModel,
    data: Any,
    out: Path | None = None,
    max_tokens: int = 100,
    temperature: float = 0.0,
) -> Predictions:
    """``out`` is a folder for masks. The later arguments are for a language model."""
    if out is not None and not trained.task.extent:
        raise InputError("--out: this is a folder for masks, and the model predicts none")
    schema, classes = trained.schema, trained.task.classes
    source = schema.embedded
    images = source and schema.model_copy(update={"shape": source.shape, "bits": source.bits})
    new = read_unlabelled(data, trained.data, images or schema.features_of or schema)
    if not (count := len(new.inputs)):
        raise InputError("The input holds no samples")
    ids = new.ids or [str(row) for row in range(count)]
    if trained.task.vocabulary:
        responses, cut = generate(trained, list(new.inputs[:][:, 0]), max_tokens, temperature)
        nothing = np.empty((count, 0), np.float32)
        return Predictions(ids, [], nothing, (), (*new.notes, *cut), {"response": responses})
    inputs, cut = encoded_inputs(new.inputs, schema, trained.model)
    split = Split(inputs, np.zeros(count))
    split = Split(features(source, split), split.labels) if source else split
    check_ids(trained.module, {"the input": split}, schema)
    size = forward_batch(trained.task, schema.is_text or trained.model.pretrained)
    batches = Samples.of(split, schema).batches(size)
    if trained.task.extent:
        return _segmented(trained, new, batches, out)
    with seeded(Key()("predict")), torch.no_grad():
        output = torch.cat([trained.module(batch.x) for batch in batches])
        columns = trained.task.table(output)
    decided = []
    if threshold := trained.threshold:
        columns["label"] = [classes[number] for number in threshold.labels(output).tolist()]
        decided.append(
            f"The label is {classes[threshold.positive]} where its probability is above "
            f"{torch.tensor(threshold.log_odds).sigmoid():.4g}, the run's decision threshold."
        )
    labels = list(map(str, columns.get("label", ()))) if classes else []
    shares = [columns[f"p_{name}"] for name in classes if f"p_{name}" in columns]
    probabilities = np.stack(shares, 1) if shares else np.empty((count, 0), np.float32)
    measured = not (source or schema.features_of or schema.is_text)
    notes = (*new.notes, *cut, *decided, *(out_of_range(inputs, ids, schema) if measured else ()))
    return Predictions(ids, labels, probabilities, classes, notes, columns)


def _segmented(
    trained: TrainedModel, new: Unlabelled, batches: Iterable[Samples], out: Path | None
) -> Predictions:
    task, count = trained.task, len(new.inputs)
    ids = new.ids or list(map(str, range(count)))
    sizes: Iterable[tuple[int, ...]] = new.sizes or [task.extent] * count
    with seeded(Key()("predict")), torch.no_grad():
        outputs = (output for batch in batches for output in trained.module(batch.x))
        masks = [mask_of(task, *each) for each in zip(outputs, sizes, strict=True)]
    files = {"mask": write_masks(out, ids, masks, trained.schema.mask_values)} if out else {}
    areas = np.concatenate([pixel_counts(mask[None], len(task.classes)) for mask in masks])
    columns = files | {f"pixels_{c}": own for c, own in zip(task.classes, areas.T, strict=True)}
    nothing = np.empty((count, 0), np.float32)
    return Predictions(ids, [], nothing, task.classes, new.notes, columns, masks)
