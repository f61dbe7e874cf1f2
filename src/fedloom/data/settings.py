"""The ``[data]`` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PositiveInt, field_validator, model_validator

from fedloom.data.labels import bare, fold
from fedloom.data.mapping import (
    EVERY_ROW,
    LAYOUT,
    MAX_HEADER_LINE,
    Missing,
    Recode,
    Scale,
    SiteMapping,
    missing_words,
)
from fedloom.data.schema import Schema
from fedloom.data.windows import WindowSettings
from fedloom.settings import Settings, key_error


class DataSettings(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    source: str | Annotated[dict[str, str], Field(min_length=1)] | None = None
    """A name from the catalogue, a path relative to the experiment file, or a table by site."""
    train_limit: PositiveInt | None = None
    """Train on a seeded, stratified sample of this size."""
    test_limit: PositiveInt | None = None
    """Test on a seeded, stratified sample of this size."""
    test_share: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """Where the source has no test split, the share that is held out as one. With 0, the metrics
    are of the training samples."""
    test_by: str | None = None
    """The column whose cell decides whether a row is held out. By default data.id. "" is none."""
    test_group: str | None = None
    """A group whose samples are the whole test split, and which takes no part in training."""
    one_hot: bool = True
    """Labels in several columns, with exactly one 1 in every row, are single classes."""
    augment: tuple[Literal["flip", "crop"], ...] = ()
    """For training images: mirror them left to right, and shift them by up to an eighth."""

    label: str | tuple[str, ...] | None = None
    """The column to predict, or a list of them: several labels, or several targets."""
    time: str | None = None
    """For survival, in place of label: the column of times to the event or to censoring."""
    event: str | None = None
    """For survival: the column that is 1 for an event, and 0 for a censored row."""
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
    text: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """A column of text, or several, which an empty line joins. It is then the only input."""
    response: str | None = None
    """The column that a language model learns to write when data.text is its prompt."""
    max_length: Annotated[int, Field(ge=4, le=1 << 20)] | None = None
    """Texts are cut to this many tokens. By default 512, or less if the model reads less."""
    inputs: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """The only columns that are inputs, in place of ignore."""
    ignore: tuple[str, ...] = ()
    """Columns that are not inputs."""
    categorical: tuple[str, ...] = ()
    """Columns to read as categories, although they hold numbers."""
    skip_unlabelled: bool | None = None
    """Leave out the rows whose label is empty. By default they are refused."""

    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    """Between a text table's cells. By default it is found from the file."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. By default it is found from the file."""
    header: bool | None = None
    """false: the first row is data, and the columns are named 1, 2, and so on."""
    sheet: str | None = None
    """Of a workbook. By default, the only one that holds such a table."""
    header_line: Annotated[int, Field(gt=0, le=MAX_HEADER_LINE)] | None = None
    """The line that holds the column names. By default it is found from the file."""
    encoding: str = "utf-8"
    """Of a text table."""
    missing: Missing = ()
    """Further words that mean an empty cell: a list, or lists by column, where "*" is any."""
    rename: dict[str, str] | None = None
    """From a column's name in the files to the one that all other settings use."""
    recode: Recode | None = None
    """By column, from the values in the files to those that are used."""
    scale: Scale | None = None
    """By column, a factor that changes its unit."""
    sites: dict[str, SiteMapping] | None = None
    """By site, how its table differs from the others. That is applied first."""

    window: WindowSettings | None = None
    """Makes each sample a window of a table's consecutive rows."""
    declared: Schema = Field(default_factory=Schema, alias="schema")

    @property
    def labels(self) -> tuple[str, ...]:
        if self.time and self.event:
            return self.time, self.event
        return (self.label,) if isinstance(self.label, str) else self.label or ()

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.text] if isinstance(self.text, str) else self.text or ()))

    @property
    def models_language(self) -> bool:
        return self.declared.task == "language-model"

    @property
    def numeric_labels(self) -> bool:
        return self.declared.names_key == "targets"

    @property
    def forecasts(self) -> bool:
        """If so, the label's past can be an input."""
        return bool(self.window and self.window.horizon)

    def named_columns(self) -> list[tuple[str, str]]:
        """Each column that the settings keep out of the inputs, with its key."""
        keys = "time", "event", "group", "keep_together", "split", "id", "image", "response"
        return [
            *((name, "data.label") for name in self.labels if not self.time),
            *((name, "data.text") for name in self.texts),
            *((name, f"data.{key}") for key in keys if (name := getattr(self, key))),
            *(self.window.named_columns() if self.window else ()),
            *((name, "data.ignore") for name in self.ignore),
        ]

    def missing_in(self, column: str) -> tuple[str, ...]:
        return missing_words(self.missing, column)

    def mapping_of(self, site: str) -> SiteMapping:
        sites = {fold(name): own for name, own in (self.sites or {}).items()}
        return sites.get(fold(site)) or sites.get(EVERY_ROW) or SiteMapping()

    def at_site(self, site: str) -> Self:
        """The settings for a table that is written as this site writes its own."""
        if not self.sites:
            return self
        own = self.mapping_of(site)
        layout = own.model_dump(include=set(LAYOUT), exclude_none=True)
        rest = own.model_copy(update=dict.fromkeys(layout))
        return self.model_copy(update=layout | {"sites": {EVERY_ROW: rest}})

    @model_validator(mode="before")
    @classmethod
    def _defaults(cls, table: Any) -> Any:
        named = isinstance(table, dict) and type(table.get("id")) in (str, int) and table["id"]
        return {"test_by": named} | table if named else table

    @model_validator(mode="before")
    @classmethod
    def _survival(cls, table: Any) -> Any:
        """A column of times says what the task is."""
        if not isinstance(table, dict) or not (table.get("time") or table.get("event")):
            return table
        for key in (key for key in ("time", "event") if not table.get(key)):
            raise key_error(key, "survival needs both data.time and data.event. Name this column")
        if bare(str(table["time"])) == bare(str(table["event"])):
            raise key_error("event", "this is also data.time. Name the column of 0 and 1")
        if table.get("label") not in (None, table["time"], table["event"]):
            raise key_error("label", "data.time and data.event take its place. Remove it")
        if not isinstance(schema := table.get("schema", {}), dict):
            return table
        if schema.get("task", "survival") != "survival":
            problem = f"this is for survival, and data.schema is for {schema['task']}"
            raise key_error("time", f"{problem}. Run `fedloom init` again with this setting")
        return table | {"schema": schema | {"task": "survival"}}

    @model_validator(mode="before")
    @classmethod
    def _text(cls, table: Any) -> Any:
        """A column of text says what the inputs are, and one of responses what the task is."""
        if not isinstance(table, dict) or not (table.get("text") or table.get("response")):
            return table
        if not table.get("text"):
            raise key_error("text", "data.response needs a column of prompts. Name it here")
        if not isinstance(schema := table.get("schema", {}), dict):
            return table
        implied = {"dtype": "text", "shape": (2,)}
        implied |= {"task": "language-model"} if table.get("response") else {}
        if schema.get("columns") or schema.get("task") not in (
            None,
            implied.get("task", schema.get("task")),
        ):
            problem = (
                "data.schema was written without it. Run `fedloom init` again with this setting"
            )
            raise key_error("response" if table.get("response") else "text", problem)
        return table | {"schema": schema | implied}

    @field_validator("inputs", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str | int | float) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        taken = {bare(name): key for name, key in self.named_columns()}
        if self.forecasts:
            taken = {name: key for name, key in taken.items() if key != "data.label"}
        for name in (name for name in self.inputs or () if bare(name) in taken):
            raise key_error("inputs", f"'{name}' is also named in {taken[bare(name)]}. Remove one")
        if self.forecasts and self.time:
            raise key_error(
                "window.horizon", "survival is predicted from a window's end. Remove it"
            )
        if self.window and self.image:
            raise key_error("window", "windows are of numbers and categories, not of data.image")
        for key in ("window", "image", "inputs") if self.texts else ():
            if getattr(self, key):
                raise key_error(key, "with data.text, the text is the only input. Remove one")
        for name in (name for name in self.labels if bare(name) in map(bare, self.texts)):
            raise key_error("text", f"'{name}' is also the label, which it would give away")
        if self.response and bare(self.response) in map(bare, self.texts):
            raise key_error("response", "this is also in data.text, which would give it away")
        if self.inputs and self.image:
            raise key_error("inputs", "with data.image, the images are the only input. Remove one")
        return self
