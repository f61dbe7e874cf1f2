"""Writing a run's model so that it loads without fedloom."""

import io
from pathlib import Path

import torch
from torch import Tensor, nn

from fedloom.data.dataset import task_of
from fedloom.data.schema import Schema
from fedloom.errors import InputError
from fedloom.experiment.exported import as_safetensors
from fedloom.experiment.reopen import Reopened
from fedloom.files import write_atomically


class _Program(nn.Module):
    """Raw samples to probabilities."""

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, schema: Schema) -> None:
        super().__init__()
        self.network, self._columns, self._task = network, schema.columns, task_of(schema)
        by_channel = (-1, *[1] * (len(schema.shape or ()) - 1))
        self.register_buffer("mean", torch.tensor(schema.mean).float().view(by_channel))
        self.register_buffer("std", torch.tensor(schema.std).float().view(by_channel))

    def forward(self, raw: Tensor) -> Tensor:
        x = ((raw if self._columns is None else self._features(raw)) - self.mean) / self.std
        return self._task.probabilities(
            self.network(x if self._columns is None else x.nan_to_num())
        )

    def _features(self, cells: Tensor) -> Tensor:
        features = []
        for cell, column in zip(cells.split(1, 1), self._columns or (), strict=True):
            if column.categories is not None:
                features.append((cell == torch.arange(len(column.categories))).float())
            else:
                features += [cell, cell.isnan().float()][: 1 + column.gaps]
        return torch.cat(features, 1)


def export(run: Reopened, out: Path, client: str | int | None) -> Path:
    schema, suffix = run.world.dataset.schema, out.suffix.lower()
    if suffix not in (".safetensors", ".pt2"):
        raise InputError("--out: end it in .safetensors for the weights, or in .pt2 for a program")
    predictor = run.predictor(client)
    if suffix == ".safetensors":
        content = as_safetensors(predictor, run.experiment)
    else:
        content = _traced(_Program(predictor.module, schema).eval(), schema)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, content)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None
    return out


def _traced(program: nn.Module, schema: Schema) -> bytes:
    shape = (schema.shape or ()) if schema.columns is None else (len(schema.columns),)
    try:
        exported = torch.export.export(
            program, (torch.zeros(2, *shape),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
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
