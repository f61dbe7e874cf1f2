"""What a data set's samples and labels are: the ``[data.schema]`` table."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from fedloom.data.limits import MAX_AXES, MAX_CATEGORIES, MAX_CLASSES, MAX_SAMPLE_VALUES
from fedloom.settings import Settings, key_error
from fedloom.tasks.task import UNLABELLED, Reading

SCALING = "mean", "std", "target_mean", "target_std"
COLOUR = 1 << 24
"""A mask's numbers are below this."""
ANY_OTHER = "*"


class Column(Settings):
    """A table's column that is an input: a number, or one of some categories."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str
    """As the table has it."""
    categories: tuple[str, ...] | None = None
    """Each is one feature, 0 or 1. An empty cell or another value sets none of them."""
    gaps: bool = False
    """For a number: a second feature is 1 where the cell is empty."""

    @property
    def numeric(self) -> list[bool]:
        """For each of its features, whether it is a number, and so is standardised."""
        return (
            [True] + [False] * self.gaps
            if self.categories is None
            else [False] * len(self.categories)
        )


class InputField(Settings):
    """One of a dict of inputs. It is never scaled."""

    shape: tuple[PositiveInt, ...] = ()
    """Of one sample."""
    dtype: Literal["float32", "int64", "bool"] = "float32"
    """The type in which the model gets it."""


class Embedded(Settings):
    """The images that a run's frozen features stand for, and the backbone that gives them."""

    backbone: str
    """The model that gave the features."""
    size: Annotated[int, Field(gt=0, le=1024)]
    """The side to which images were resized."""
    shape: tuple[PositiveInt, ...]
    """Of an image, channels first."""
    bits: int
    """The depth of a pixel."""


class Schema(Settings):
    """What all parties agree on before training. What is left out is read from the data."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    classes: tuple[str, ...] | None = None
    """The names of the classes, in the order of the model's outputs."""
    shape: tuple[PositiveInt, ...] | None = None
    """The shape of one sample, channels first. Image files are resized to it."""
    task: Reading | None = None
    """Whether a sample has one class, any number of labels, numbers, or a mask."""
    bits: Literal[8, 16] | None = None
    """For images, the depth of a pixel."""
    columns: tuple[Column, ...] | None = None
    """For tables, the inputs, in the order of the features."""
    mean: tuple[float, ...] | None = None
    """Subtracted from the inputs: one value, or one for each channel or feature."""
    std: tuple[PositiveFloat, ...] | None = None
    """Divides the inputs, likewise."""
    embedded: Embedded | None = None
    """Set by embedding.features."""
    targets: tuple[str, ...] | None = None
    """The names of the numbers to predict, in the order of the model's outputs."""
    target_mean: tuple[float, ...] | None = None
    """Subtracted from the targets for training: one value, or one for each."""
    target_std: tuple[PositiveFloat, ...] | None = None
    """With target_mean, standardises the targets for training: one value, or one for each."""
    dtype: Literal["float32", "float64", "int64", "text"] | None = None
    """int64 inputs are ids, and are never scaled. By default they are if the model embeds them.
    float64 keeps a table's exact values until they have been scaled. data.text sets text."""
    fields: dict[str, InputField] | None = None
    """For a dict of inputs, the shape and the type of each."""
    step: PositiveFloat | None = None
    """For windows, the usual time from a row to the next: in seconds, if the times are dates."""

    mask_values: tuple[int | str, ...] | None = None
    """What masks hold for each class: a number, a colour such as "#ff0000", or "*" for the rest."""
    mask_ignore: int | str | None = None
    """What masks hold for a pixel that has no label."""
    vocabulary: PositiveInt | None = None
    """Set once text has become tokens: how many the tokeniser has."""
    features_of: "Schema | None" = None
    """Set by adapter.kind = "head": the samples that the inputs are frozen features of."""

    @property
    def is_text(self) -> bool:
        return self.dtype == "text"

    @property
    def extent(self) -> tuple[int, ...]:
        """The height and width of masks."""
        return (self.shape or ())[1:] if self.task == "segmentation" else ()

    @property
    def keeps_types(self) -> bool:
        """Whether the inputs are ids, text or a dict, which reach the model unscaled."""
        return self.dtype in ("int64", "text") or bool(self.fields)

    @property
    def scales(self) -> bool:
        """Whether a known scaling changes the inputs."""
        return any(self.mean or ()) or any(each != 1 for each in self.std or ())

    @model_validator(mode="before")
    @classmethod
    def _unscaled(cls, table: Any) -> Any:
        ids = isinstance(table, dict) and table.get("dtype") in ("int64", "text")
        if ids or (isinstance(table, dict) and table.get("fields")):
            implied = {"mean": (0,), "std": (1,)} | ({"shape": ()} if table.get("fields") else {})
            return table | {key: own for key, own in implied.items() if table.get(key) is None}
        return table

    @property
    def names_key(self) -> str:
        """The key that names the model's outputs."""
        return "targets" if self.task in ("regression", "survival") else "classes"

    @property
    def scaling(self) -> list[list[float]]:
        return [list(values) for key in SCALING if (values := getattr(self, key))]

    @property
    def unscaled(self) -> list[str]:
        """The keys of the scaling that are still to be computed."""
        return [key for key in SCALING[: 4 if self.targets else 2] if getattr(self, key) is None]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise key_error("std" if self.mean else "mean", "mean and std must be given together")
        if self.keeps_types and self.scales:
            raise key_error("std", "ids and dicts of inputs are never scaled. Remove mean and std")
        if (self.target_mean is None) != (self.target_std is None):
            raise key_error("target_std", "target_mean and target_std must be given together")
        if self.classes is not None and len(set(self.classes)) < len(self.classes):
            raise key_error("classes", "a name is listed twice")
        for key, shape in (
            ("shape", self.shape),
            *(("fields", field.shape) for field in (self.fields or {}).values()),
            ("embedded", self.embedded and self.embedded.shape),
        ):
            if shape and (len(shape) > MAX_AXES or math.prod(shape) > MAX_SAMPLE_VALUES):
                limit = f"{MAX_SAMPLE_VALUES:,} values, on up to {MAX_AXES} axes"
                raise key_error(key, f"the limit for one sample is {limit}")
        if len(self.classes or ()) > MAX_CLASSES:
            raise key_error("classes", f"the limit is {MAX_CLASSES:,} classes")
        if any(len(column.categories or ()) > MAX_CATEGORIES for column in self.columns or ()):
            raise key_error("columns", f"the limit for a column is {MAX_CATEGORIES:,} categories")
        return self

    @model_validator(mode="after")
    def _check_masks(self) -> Self:
        values, ignored = self.mask_values or (), {self.mask_ignore} - {None}
        for key, own in ("mask_values", set(values) - {ANY_OTHER}), ("mask_ignore", ignored):
            for value in own:
                colour = isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value)
                if not (colour or (isinstance(value, int) and 0 <= value < COLOUR)):
                    raise key_error(key, f'{value!r} is no number from 0, nor a "#rrggbb" colour')
        if self.mask_values is not None and not 2 <= len(values) <= UNLABELLED:
            raise key_error("mask_values", f"give from 2 to {UNLABELLED}, the background's first")
        return self
