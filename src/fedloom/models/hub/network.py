"""A pretrained model as the run's network, or as the source of a head's features."""

import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn

from fedloom.data.schema import Schema
from fedloom.errors import InputError
from fedloom.keys import Key, seeded
from fedloom.models.base import OnBase, make_base
from fedloom.models.hub.files import Base, blamed
from fedloom.models.hub.loading import Loaded, load, load_processor
from fedloom.models.lora import AdapterSettings
from fedloom.models.model import probe_of


class Pretrained(OnBase):
    """Takes the run's inputs, and gives logits in float32."""

    def __init__(self, base: Base, schema: Schema, network: Any, frozen: bool) -> None:
        super().__init__()
        self.network: Any = network
        self._frozen, self._reduced = frozen, base.settings.dtype != "float32"
        self.head_scale = 1.0
        self._processor = None if schema.is_text else load_processor(base)
        top = 255 / (2 ** (schema.bits or 8) - 1)
        self._pixels = [[top * each for each in own or ()] for own in (schema.mean, schema.std)]
        taken = inspect.signature(network.forward).parameters
        wanted = {"use_cache": False} if schema.is_text else {}
        wanted |= {"interpolate_pos_encoding": True} if base.settings.size else {}
        self.options = {key: value for key, value in wanted.items() if key in taken}
        # Through this, fingerprints and saved models cover the base without holding it.
        digest = bytes.fromhex(base.settings.sha256 or "")
        self.register_buffer("base_sha256", torch.tensor(list(digest), dtype=torch.uint8))

    def forward(
        self, x: Tensor | None = None, input_ids: Any = None, attention_mask: Any = None
    ) -> Tensor:
        if x is not None:
            inputs = {"pixel_values": self._processed(x)}
        else:
            # Some models find a text's end, or its positions, from the padding token.
            ids = input_ids.where(attention_mask > 0, self.network.config.pad_token_id or 0)
            inputs = {"input_ids": ids, "attention_mask": attention_mask}
        logits: Tensor = self.call(**inputs, **self.options).logits
        return logits.float() if self.head_scale == 1 else self.head_scale * logits.float()

    def call(self, **inputs: Any) -> Any:
        if not self._reduced:
            return self.network(**inputs)
        with torch.autocast(self.get_buffer("base_sha256").device.type, torch.bfloat16):
            return self.network(**inputs)

    def train(self, mode: bool = True) -> Self:
        """A frozen base drops nothing out, and keeps its BatchNorm statistics."""
        super().train(mode and not self._frozen)
        for path, layer in self.named_modules():
            checkpoints = getattr(layer, "gradient_checkpointing", False)
            if not path or ".lora_dropout" in path or checkpoints:
                layer.training = mode
        return self

    def _processed(self, x: Tensor) -> Any:
        """The model's own processor gets the images as their files hold them."""
        mean, std = (torch.tensor(each).view(-1, 1, 1) for each in self._pixels)
        pixels = (x.detach().cpu() * std + mean).round().clamp(0, 255).to(torch.uint8)
        images = list(pixels.expand(-1, 3, -1, -1).numpy())
        done = self._processor(images, input_data_format="channels_first", return_tensors="pt")  # type: ignore[misc]
        return done["pixel_values"].to(x.device)


def check_inputs(base: Base, schema: Schema) -> None:
    shape = schema.shape or ()
    images = schema.bits and len(shape) == 3 and shape[0] in (1, 3)
    if schema.extent or not (schema.is_text or images):
        raise InputError(
            f"model.name: {base.source} can classify text or images, or model a language, and this "
            f"data has {'masks' if schema.extent else f'samples of shape {shape}'}. For a table's "
            "text, name its column in data.text. Images are grey or RGB, of 8 or 16 bits."
        )
    if schema.is_text and base.settings.size:
        raise InputError("model.size: this is for images. For text, set data.max_length")


def pretrained(
    base: Base, schema: Schema, outputs: int, adapter: AdapterSettings | None
) -> tuple[Pretrained, list[str]]:
    """With notes on what is trained. Without an adapter, all of it is."""
    from peft import inject_adapter_in_model

    if adapter is None and base.settings.dtype != "float32":
        raise InputError("model.dtype: this is for a frozen base. Use [adapter] or train.precision")
    loaded = load(base, schema, outputs, base.settings.dtype)
    network, total = loaded.network, loaded.network.num_parameters()
    with blamed(base.source):
        if base.settings.checkpointing:
            network.activation_checkpointing_enable()
            network.disable_input_require_grads()
        if adapter:
            inject_adapter_in_model(loaded.lora_config(adapter), network)
    for name, weight in network.named_parameters():
        in_head = loaded.in_head(name) and not name.startswith(loaded.bypassed)
        weight.requires_grad = not adapter or ".lora_" in name or in_head
        if weight.requires_grad:
            weight.data = weight.data.to(torch.float32, copy=True)
    trained = network.num_parameters(only_trainable=True)
    notes = [f"All {total:,} weights of {base.source} are trained and sent. [adapter] trains few."]
    if adapter:
        make_base(network)
        notes = [f"{trained:,} weights are trained, on a frozen {base.source} of {total:,}."]
    if loaded.bypassed:
        notes.append("The pooler's weights are replaced by the identity, which suits a new head.")
    if loaded.heads and not loaded.fresh:
        notes.append(f"The head starts as {base.source} has it, for classes in that model's order.")
    module = Pretrained(base, schema, network, adapter is not None).eval()
    if adapter and adapter.head_scale != 1:
        if not loaded.heads:
            raise InputError("adapter.head_scale: a language model gets no new head. Remove it")
        module.head_scale = adapter.head_scale
        for weight in head_and_features(module, probe_of(schema, 1))[0].parameters():
            weight.data /= adapter.head_scale
    return module, notes


def for_features(base: Base, schema: Schema, outputs: int, dtype: str) -> Loaded:
    """Layers that the files lack pass their input on, so that no seed decides the features."""
    with seeded(Key()):
        loaded = load(base, schema, outputs, dtype)
    for path, layer in loaded.network.named_modules():
        if f"{path}.weight" in loaded.fresh and isinstance(layer, nn.Linear):
            nn.init.eye_(layer.weight)
    return loaded


def head_and_features(module: nn.Module, x: Any) -> tuple[Any, Tensor]:
    """The last dense layer that runs, and what it reads for each sample."""
    calls: list[tuple[nn.Module, Tensor]] = []

    def noted(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        calls[:] = [(layer, inputs[0])]

    dense = (layer for layer in module.modules() if isinstance(layer, nn.Linear))
    hooks = [layer.register_forward_pre_hook(noted) for layer in dense]
    with torch.no_grad():
        module(**x) if isinstance(x, dict) else module(x)
    for hook in hooks:
        hook.remove()
    [(head, features)] = calls
    if features.ndim == 3:
        # A decoder is read at the last token.
        features = features[torch.arange(len(features)), x["attention_mask"].sum(1) - 1]
    return head, features.float()
