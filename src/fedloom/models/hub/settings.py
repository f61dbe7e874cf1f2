"""The keys of ``[model]`` for a name such as ``hf:owner/model``."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fedloom.settings import Settings

PREFIX = "hf:"


class HubSettings(Settings):
    """A model on the Hugging Face hub, or its folder. The task chooses the head."""

    revision: str | None = None
    """A commit, branch or tag. The run records the commit."""
    sha256: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """Of the model's files. The run records it, and every later use of the base checks it."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of a frozen base. bfloat16 halves its memory. What is trained stays in float32."""
    checkpointing: bool = False
    """Compute activations again in the backward pass, and do not keep them."""
    size: Annotated[int, Field(ge=16, le=4096)] | None = None
    """Images are resized to this many pixels a side. By default, as in pretraining."""


def source_of(name: str) -> str | None:
    """What follows the prefix, if the name has it."""
    name = name.strip()
    return name[len(PREFIX) :].strip() if name.lower().startswith(PREFIX) else None


def is_folder(source: str, folder: Path = Path()) -> bool:
    like_a_path = source.startswith((".", "~")) or source.count("/") > 1
    return like_a_path or Path(source).is_absolute() or (folder / source / "config.json").is_file()


def in_folder(name: str, folder: Path) -> str:
    """With an absolute path, if it names a folder."""
    if not (source := source_of(name)) or not is_folder(source, folder):
        return name
    return f"{PREFIX}{(folder / Path(source).expanduser()).absolute()}"
