"""Finding a pretrained model's files, fetching them once, and checking that they are the same."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from fedloom.data.cache import stamp
from fedloom.errors import InputError, require_extra
from fedloom.models.catalogue import ModelSettings
from fedloom.models.hub.settings import HubSettings, is_folder, source_of
from fedloom.settings import parse

_WEIGHTS = "model.safetensors", "model-*.safetensors", "model.safetensors.index.json"
_SMALL = (
    *("config.json", "preprocessor_config.json", "chat_template.jinja", "tokenizer*.json"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model"),
)
_COPIES_IN_TRAINING = 8
"""Without an adapter: the start, the server's and a client's, an update, gradients and moments."""


@dataclass(frozen=True)
class Base:
    """A model whose files are on this machine."""

    source: str
    folder: Path
    settings: HubSettings
    """With the revision and the hash of these files."""

    def load(self, kind: Any, **options: Any) -> Any:
        """One of transformers' Auto classes, from the files alone and never with their code."""
        with blamed(self.source):
            return kind.from_pretrained(
                self.folder, local_files_only=True, trust_remote_code=False, **options
            )


def find_base(model: ModelSettings, frozen: bool = True, download: bool = True) -> Base:
    """The hub is asked only for what its cache on this machine lacks."""
    source, settings = source_of(model.name), parse(HubSettings, model.options, "model")
    if not source:
        raise InputError("model.name: after hf:, give a name on the Hugging Face hub, or a folder")
    require_extra("model.name: a pretrained model", "hub", "transformers", "peft")

    def check(folder: Path) -> None:
        if not (folder / "config.json").is_file():
            raise InputError(
                f"model.name: there is no config.json in {source}. Name a model for transformers "
                "on the hub, or a folder that save_pretrained wrote."
            )
        itemsize = getattr(torch, settings.dtype).itemsize if frozen else 4 * _COPIES_IN_TRAINING
        _check_memory(
            source, _count_weights(source, folder, stamp([folder / "config.json"])), itemsize
        )

    local = is_folder(source)
    folder = Path(source) if local else _snapshot(source, settings.revision, download, check)
    check(folder)
    if not _files(folder, _WEIGHTS):
        raise InputError(
            f"model.name: {source} has no model.safetensors. Pickled weights can run code, so they "
            "are never loaded. If you trust them, load the model and call save_pretrained."
        )
    files = _files(folder, _WEIGHTS + _SMALL)
    digest = _digest(files, stamp(files))
    if settings.sha256 not in (None, digest):
        raise InputError(
            f"model.sha256: the files in {folder} are not those of the run's base, which has the "
            f"hash {settings.sha256}. They have changed or are damaged, or are another revision."
        )
    pins = {"sha256": digest, "revision": settings.revision if local else folder.name}
    return Base(source, folder, settings.model_copy(update=pins))


@contextmanager
def blamed(source: str) -> Iterator[None]:
    """Also keeps transformers quiet, since the run tells in its own words what was done."""
    logging: Any = import_module("transformers.utils.logging")
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().split("\n")[0].split())[:300]
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which fedloom never runs"
        raise InputError(f"model.name: {source} cannot be used: {cause}") from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def _snapshot(
    name: str, revision: str | None, download: bool, check: Callable[[Path], None]
) -> Path:
    """``check`` sees the small files before the weights are fetched."""
    from huggingface_hub import errors, snapshot_download

    def fetch(patterns: tuple[str, ...], at: str | None, **options: Any) -> Path:
        return Path(snapshot_download(name, revision=at, allow_patterns=[*patterns], **options))

    with suppress(OSError, ValueError):
        if _files(folder := fetch(_SMALL + _WEIGHTS, revision, local_files_only=True), _WEIGHTS):
            return folder
    page = f"https://huggingface.co/{name}"
    if not download:
        raise InputError(
            f"model.name: {name} is not on this machine, and a site downloads nothing unasked. "
            f"Run `hf download {name} --revision {revision}`, or serve a copy of its folder with "
            "--set model.name=hf:FOLDER."
        )
    try:
        folder = fetch(("config.json",), revision)
        check(folder)
        return fetch(_SMALL + _WEIGHTS, folder.name)
    except InputError:
        raise
    except errors.GatedRepoError:
        problem = f"is gated. Accept its terms at {page}, and log in with `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision '{revision}'. Mend model.revision"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is no folder, and is not on the Hugging Face hub, or is private. Check the name"
    except Exception as error:
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        problem = (
            f"was refused by the hub with status {status}. Check the name and your access"
            if status
            else f"is not on this machine, and the hub cannot be reached ({type(cause).__name__})"
        ) + f". You can also download it from {page}, and name its folder as hf:FOLDER"
    raise InputError(f"model.name: {name} {problem}.")


def _files(folder: Path, patterns: tuple[str, ...]) -> tuple[Path, ...]:
    return tuple(sorted({f for each in patterns for f in folder.glob(each) if f.is_file()}))


@cache
def _digest(files: tuple[Path, ...], _stamp: str) -> str:
    digests = {}
    for path in files:
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps(digests).encode()).hexdigest()


@cache
def _count_weights(source: str, folder: Path, _stamp: str) -> int:
    from transformers import AutoConfig, AutoModel

    config = Base(source, folder, HubSettings()).load(AutoConfig)
    # On the meta device, tensors have shapes and no memory.
    with blamed(source), torch.device("meta"):
        network = AutoModel.from_config(config, trust_remote_code=False)  # type: ignore[no-untyped-call]
    return int(network.num_parameters())


def _check_memory(source: str, weights: int, itemsize: int) -> None:
    import psutil

    if (needed := weights * itemsize) > (total := psutil.virtual_memory().total):
        remedy = {2: "", 4: ', or set model.dtype = "bfloat16"'}.get(itemsize, ", or add [adapter]")
        raise InputError(
            f"model.name: the {weights:,} weights of {source} need {needed / 1e9:,.1f} GB, and "
            f"this machine has {total / 1e9:,.1f} GB of memory. Choose a smaller model{remedy}."
        )
