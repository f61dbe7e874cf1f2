"""Starting weights from a safetensors file, or from a model on the Hugging Face hub."""

import re
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fedloom.errors import InputError
from fedloom.models.model import Model
from fedloom.weights import Weights

_FILE = "model.safetensors"


def names_a_path(source: str, folder: Path) -> bool:
    """Anything that does not look like ``owner/model``, or that exists, is a path."""
    suffixes = ".safetensors", ".pt", ".pth", ".bin", ".ckpt"
    return (
        source.count("/") != 1
        or source.lower().endswith(suffixes)
        or source[0] in "./~"
        or (folder / source).exists()
    )


def starting_weights(source: str, model: Model) -> tuple[Weights, list[str]]:
    """The tensors that fit the model, and notes on those that were adapted."""
    saved = read_weights("model.weights", weights_file("model.weights", source))
    weights, notes = Weights(), []
    fresh = any(n not in saved or saved[n].shape != model.initial[n].shape for n in model.head)
    if fresh and model.body:
        notes.append(f"The head, {model.head_layer}, starts afresh: {source} has none that fits.")
    for name in model.body if fresh and model.body else model.initial:
        if name not in saved:
            raise InputError(
                f"model.weights: {source} has no tensor '{name}'. Its names start: "
                f"{', '.join(list(saved)[:4])}. Are these weights of this model?"
            )
        tensor, wanted = saved[name].float(), model.initial[name].shape
        if (
            tensor.ndim == 4
            and tensor.shape[1] == 3
            and wanted == (len(tensor), 1, *tensor.shape[2:])
        ):
            # This gives a grey image the response that its colour copy would get.
            tensor = tensor.sum(1, keepdim=True)
            notes.append(f"The colour channels of {name} are summed, because the images are grey.")
        if tensor.shape != wanted:
            stem = (
                ' Try stem = "imagenet".'
                if name == "conv1.weight" and tensor.shape[-1] == 7
                else ""
            )
            raise InputError(
                f"model.weights: {name} has shape {tuple(tensor.shape)} in {source}, "
                f"but {tuple(wanted)} in the model.{stem}"
            )
        if not tensor.isfinite().all():
            raise InputError(f"model.weights: {name} in {source} is not finite")
        weights[name] = tensor
    return weights, notes


def weights_file(key: str, source: str) -> Path:
    path = Path(source) if names_a_path(source, Path()) else _download(key, source)
    path = path / _FILE if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{key}: there is no file {path}. Give a safetensors file, or its folder")
    return path


def read_weights(key: str, path: Path) -> dict[str, Tensor]:
    try:
        saved = safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{key}: {path} is damaged, or is not a safetensors file ({error}). Pickled "
            "weights are never loaded: save them with safetensors.torch.save_file."
        ) from None
    for prefix in ("module.", "_orig_mod."):
        if all(name.startswith(prefix) for name in saved):
            saved = {name.removeprefix(prefix): tensor for name, tensor in saved.items()}
    if any(name.removeprefix("resnet.").startswith("embedder.embedder.") for name in saved):
        saved = {_usual_name(name): tensor for name, tensor in saved.items()}
    return saved


def _usual_name(name: str) -> str:
    """For a tensor of a ResNet that transformers saved."""
    name = name.removeprefix("resnet.").replace("classifier.1.", "fc.")
    name = name.replace("embedder.embedder.", "layer.0.")
    name = re.sub(r"encoder\.stages\.(\d)\.layers", lambda m: f"layer{int(m[1]) + 1}", name)
    for number, (theirs, ours) in enumerate((("convolution", "conv"), ("normalization", "bn"))):
        name = name.replace(f"shortcut.{theirs}", f"downsample.{number}")
        for place in range(3):
            name = name.replace(f"layer.{place}.{theirs}", f"{ours}{place + 1}")
    return name


def _download(key: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, _FILE))
    except Exception as error:
        raise InputError(
            f"{key}: {_FILE} of {name} cannot be fetched ({type(error).__name__}). Check "
            f"the name, or download it from https://huggingface.co/{name} and give its path."
        ) from error
