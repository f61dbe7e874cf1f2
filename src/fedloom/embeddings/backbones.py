"""Pretrained networks from images to pooled features. ResNet-50 is ours, and needs no extra."""

import hashlib
import json
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedloom.errors import InputError, lacks_extra
from fedloom.keys import Key, seeded
from fedloom.models.pretrained import names_a_path, read_weights, weights_file
from fedloom.models.resnet import resnet50

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Backbone:
    def __init__(self, key: str, source: str, size: int) -> None:
        self._key, self.source, self.size = key, source, size
        self._file = weights_file(key, source)

    @cached_property
    def identity(self) -> str:
        status = self._file.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return f"{_digest(self._file, version)}-{self.size}"

    def __call__(self, pixels: Tensor) -> Tensor:
        """``pixels`` are from 0 to 1, channels first."""
        network, (mean, std) = self._loaded
        x = F.interpolate(pixels, (self.size, self.size), mode="bilinear", antialias=True)
        x = (x - x.new_tensor(mean)[:, None, None]) / x.new_tensor(std)[:, None, None]
        network.to(x.device)
        # TensorFloat-32 would make a GPU's embeddings differ from a CPU's by more than rounding.
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return torch.flatten(
                network(x.contiguous(memory_format=torch.channels_last)), 1
            ).float()

    @cached_property
    def _loaded(self) -> tuple[nn.Module, Any]:
        saved = read_weights(self._key, self._file)
        with torch.device("meta"):
            network: Any = resnet50(3, 1, 64, "imagenet")[:-1]
        wanted = {name: tensor.shape for name, tensor in network.state_dict().items()}
        if any(name not in saved or saved[name].shape != wanted[name] for name in wanted):
            with seeded(Key()):
                return self._from_transformers()
        network.load_state_dict({name: saved[name] for name in wanted}, assign=True)
        return _folded(network.float().eval()).to(memory_format=torch.channels_last), _IMAGENET  # type: ignore[call-overload]

    def _from_transformers(self) -> tuple[nn.Module, Any]:
        try:
            from transformers import AutoModel
            from transformers.utils.hub import cached_file
        except ImportError:
            raise lacks_extra(f"{self._key}: {self.source} is no ResNet-50, so it", "hub") from None
        place = str(self._file.parent) if names_a_path(self.source, Path()) else self.source
        try:
            model, loading = AutoModel.from_pretrained(
                place, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
            processor = json.loads(
                Path(cached_file(place, "preprocessor_config.json") or "").read_bytes()
            )
            scaling = processor["image_mean"], processor["image_std"]
            # A pooling layer that the file lacks would be random.
            pools = not any("pooler" in name for name in loading["missing_keys"])
            network = _Pooled(model, pools)
            network(torch.zeros(1, 3, self.size, self.size))
        except Exception as error:
            raise InputError(
                f"{self._key}: {self.source} does not load as an image model ({error!s:.200}). Its "
                "folder needs config.json, preprocessor_config.json and model.safetensors."
            ) from error
        return network, scaling


class _Pooled(nn.Module):
    def __init__(self, model: Any, pools: bool) -> None:
        super().__init__()
        self.model, self._pools = model, pools

    def forward(self, x: Tensor) -> Any:
        resizes = (
            {"interpolate_pos_encoding": True} if self.model.config.model_type == "vit" else {}
        )
        output = self.model(pixel_values=x, **resizes)
        pooled = getattr(output, "pooler_output", None) if self._pools else None
        return output.last_hidden_state.mean(1) if pooled is None else pooled


@lru_cache(maxsize=8)
def _digest(path: Path, version: tuple[int, ...]) -> str:
    """Each run of a comparison asks several times."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def _folded(network: nn.Module) -> nn.Module:
    """With each BatchNorm merged into the convolution before it."""
    for parent in list(network.modules()):
        for (first, conv), (second, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(parent, second, nn.Identity())
    return network
