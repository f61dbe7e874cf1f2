"""The ``[data]`` table."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, PositiveInt

from fedloom.data.schema import Schema
from fedloom.settings import Settings


class DataSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    source: str | None = None
    """A name from the catalogue, or a path relative to the experiment file."""
    train_limit: PositiveInt | None = None
    """Train on a seeded, stratified sample of this size."""
    test_limit: PositiveInt | None = None
    """Test on a seeded, stratified sample of this size."""
    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Where the source has no test split, the share that is held out as one."""
    augment: tuple[Literal["flip", "crop"], ...] = ()
    """For training images: mirror them left to right, and shift them by up to an eighth."""

    label: str | tuple[str, ...] | None = None
    """The label column, or a list of them for a multi-label task."""
    group: str | None = None
    """The column that says whose row it is."""
    keep_together: str | None = None
    """Rows that share this column's value never straddle training and test."""
    split: str | None = None
    """A column that says train, val or test."""
    id: str | None = None
    """A column that names the row. It is no input, and predict prints it."""
    image: str | None = None
    """A column of image files, relative to the table. They are then the only input."""
    ignore: tuple[str, ...] = ()
    """Columns that are not inputs."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories, although they hold numbers."""

    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """Between a text table's cells. By default it is found from the file."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default it is found from the file."""
    header_line: PositiveInt | None = None
    """The line that holds the column names. By default it is found from the file."""
    encoding: str = "utf-8"
    """Of a text table."""
    missing: tuple[str, ...] = ()
    """Further words that mean an empty cell."""

    declared: Schema = Field(default_factory=Schema, alias="schema")
