"""From the ``[model]`` table to the run's network, and the type of the inputs that it is given."""

from dataclasses import replace

import torch
from torch import nn

from fedloom import usercode
from fedloom.data.dataset import Dataset
from fedloom.engine.method import Method
from fedloom.errors import InputError
from fedloom.experiment.encoding import encoded
from fedloom.experiment.settings import Experiment
from fedloom.keys import Key, seeded
from fedloom.models.hub.files import find_base
from fedloom.models.hub.loading import head_has_bias
from fedloom.models.hub.network import pretrained
from fedloom.models.ids import are_whole, check_ids, example_ids, lookups
from fedloom.models.model import Model
from fedloom.models.pretrained import starting_weights
from fedloom.models.review import check_causal, review


def make_model(
    experiment: Experiment, method: Method, module: nn.Module | None, dataset: Dataset
) -> tuple[Model, Dataset]:
    """The data set gains the type of its inputs, and the notes on the network."""
    key, settings = Key()(experiment.seed), experiment.model
    own = module is not None or usercode.names_a_file(settings.name)
    _check_suits(experiment, method, module, dataset)
    dataset = encoded(dataset, experiment)
    task, shape, outputs = dataset.task, dataset.shape, dataset.task.outputs
    with seeded(key("model")):
        if module is None:
            module, dataset = _built(experiment, dataset)
        if own and settings.find_ids and not (dataset.schema.dtype or dataset.schema.fields):
            dataset = _with_type(module, dataset)
        schema, notes = dataset.schema, _on_inputs(experiment, dataset)
        model = Model(module, shape, outputs, settings.head, task, schema)
        notes += model.notes
        # A run that is reopened with no samples only predicts.
        if own and len(dataset.train):
            check_ids(model.build(), dataset.splits, schema)
            notes += review(module, model, task.takes_logits)
        if task.vocabulary:
            check_causal(model)
        if settings.weights is not None:
            weights, adapted = starting_weights(settings.weights, model)
            model, notes = model.starting_at(weights), notes + adapted
        if (network := method.network(model, key("common"))) is not None:
            model = Model(network, shape, outputs, None, task, schema)
    model = model if settings.send_frozen else model.without_frozen()
    if frozen := model.frozen.without(model.base):
        count, every = (sum(map(torch.numel, w.values())) for w in (frozen, model.start))
        notes.append(f"{count:,} of the model's {every:,} weights are frozen, and are never sent.")
    if model.batch_norms and model.buffers and experiment.train.batch_size == 1:
        notes.append("With train.batch_size = 1, BatchNorm keeps its starting statistics.")
    if not model.parameters:
        raise InputError("model: it has no parameters to train")
    return model, replace(dataset, notes=(*dataset.notes, *notes))


def _check_suits(
    experiment: Experiment, method: Method, module: nn.Module | None, dataset: Dataset
) -> None:
    settings, schema = experiment.model, dataset.schema
    if experiment.adapter and not settings.pretrained:
        raise InputError(
            "adapter: this is for a pretrained model, such as model.name = "
            '"hf:sentence-transformers/all-MiniLM-L6-v2". Otherwise, remove the table.'
        )
    features = experiment.embedding and experiment.embedding.features
    if settings.pretrained and (settings.weights or settings.head or features):
        raise InputError(
            "model.name: a pretrained model has its own weights, head and features. Remove "
            "model.weights, model.head and embedding.features."
        )
    if experiment.train.group_by_length and not dataset.schema.is_text:
        raise InputError("train.group_by_length: this is for a network that reads text. Remove it")
    if experiment.train.micro_batch_size and not dataset.task.per_sample:
        raise InputError("train.micro_batch_size: this task's loss needs a whole batch. Remove it")
    if schema.is_text and type(module).__module__.startswith(("transformers.", "peft.")):
        raise InputError('model: it needs its tokeniser, so name it as model.name = "hf:NAME"')
    if module is not None or usercode.names_a_file(settings.name) or settings.pretrained:
        return
    if schema.is_text != settings.architecture().reads_text:
        raise InputError(
            f"model.name: {settings.name} takes measurements, and the inputs are text. Choose "
            "lstm, or a pretrained model such as hf:sentence-transformers/all-MiniLM-L6-v2."
            if schema.is_text
            else f"model.name: {settings.name} reads text. Name a table's column in data.text"
        )
    if schema.keeps_types and not schema.is_text:
        raise InputError(
            f"model.name: {settings.name} takes measurements, and the inputs are "
            f"{'a dict' if schema.fields else 'ids'}. Give a network of your own."
        )
    if method.needs_network and settings.architecture().segments != bool(schema.extent):
        raise InputError(
            f"model.name: {settings.name} gives one output for a whole image, and the labels are "
            'masks. Set model.name = "unet", or give a network of your own.'
            if schema.extent
            else f"model.name: {settings.name} is for segmentation, and the data has no masks"
        )


def _built(experiment: Experiment, dataset: Dataset) -> tuple[nn.Module, Dataset]:
    settings, task = experiment.model, dataset.task
    if source := dataset.schema.features_of:
        bias = head_has_bias(find_base(settings), source)
        return nn.Sequential(nn.Linear(dataset.shape[0], task.outputs, bias=bias)), dataset
    if not settings.pretrained:
        return settings.build(dataset.shape, task.outputs, bool(task.vocabulary)), dataset
    module, notes = pretrained(
        find_base(settings), dataset.schema, task.outputs, experiment.adapter
    )
    return module, replace(dataset, notes=(*dataset.notes, *notes))


def _with_type(module: nn.Module, dataset: Dataset) -> Dataset:
    """Whole numbers are ids if the network embeds them."""
    schema, ids = dataset.schema, example_ids((2, *dataset.shape), Key()("probe").torch())
    found, takes_ids = lookups(module, ids)
    if not found:
        whole = dataset.train.inputs.dtype.kind in "iu" and not schema.bits
        note = (
            "The inputs are whole numbers that the model does not embed, so they are taken for "
            'measurements, in float32. If they are ids, set data.schema.dtype = "int64".'
        )
        return replace(dataset, notes=(*dataset.notes, *[note] * whole))
    takes_floats = lookups(module, ids.float())[1]
    causes = {
        "they are not all whole numbers": not are_whole(dataset.splits.values()),
        "data.schema has a scaling for them. For ids, remove its mean and std": schema.scales,
        "it fails on whole numbers. Give ids and measurements as a dict": takes_floats > takes_ids,
    }
    cause = next((cause for cause, holds in causes.items() if holds), None)
    if cause is None:
        typed = schema.model_copy(update={"dtype": "int64", "mean": (0.0,), "std": (1.0,)})
        return replace(dataset, schema=typed)
    problem = f"The model embeds its inputs, but they cannot be taken for ids, because {cause}."
    if not takes_floats:
        raise InputError(f"model: {problem}")
    typed = schema.model_copy(update={"dtype": "float32"})
    return replace(dataset, schema=typed, notes=(*dataset.notes, f"Warning: {problem}"))


def _on_inputs(experiment: Experiment, dataset: Dataset) -> list[str]:
    if not (schema := dataset.schema).keeps_types:
        return []
    if dataset.augment:
        raise InputError("data.augment: this is for images, and the inputs are ids")
    if experiment.attack and experiment.attack.kind == "backdoor":
        raise InputError("attack.kind: a backdoor's trigger is for measurements, not ids or a dict")
    if schema.is_text:
        return []
    if schema.fields:
        listed = ", ".join(f"{name} ({field.dtype})" for name, field in schema.fields.items())
        return [f"The model gets these keyword arguments, and none is scaled: {listed}."]
    why = "data.schema.dtype says so" if experiment.data.declared.dtype else "the model embeds them"
    return [f"The inputs are taken for ids, and are not scaled, because {why}."]
