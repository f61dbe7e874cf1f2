"""A model of transformers with the head for a task, and where its adapters go."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedloom.data.schema import Schema
from fedloom.errors import InputError
from fedloom.models.hub.files import Base, blamed
from fedloom.models.lora import AdapterSettings
from fedloom.settings import suggest

_PROBLEMS = {"single-label": "single_label", "multi-label": "multi_label"}


@dataclass(frozen=True)
class Loaded:
    network: Any
    fresh: frozenset[str]
    """The weights that the files lack, or have in another shape."""
    heads: tuple[str, ...]
    """The layers that are saved whole beside an adapter."""
    bypassed: tuple[str, ...] = ()
    """Those of them that pass their input on, and that an adapter leaves so."""

    def in_head(self, name: str) -> bool:
        return f"{name}.".startswith(tuple(f"{head}." for head in self.heads))

    def lora_config(self, adapter: AdapterSettings, **options: Any) -> Any:
        from peft import LoraConfig
        from transformers.pytorch_utils import Conv1D

        below = {n: own for n, own in self.network.named_modules() if not self.in_head(n)}
        dense = {n: own for n, own in below.items() if isinstance(own, nn.Linear | Conv1D)}
        plain = {n: own for n, own in below.items() if type(own) is nn.Conv2d and own.groups == 1}
        # A language model's output layer is usually its embedding too.
        output = self.network.get_output_embeddings()
        able = {name: own for name, own in (dense | plain).items() if own is not output}
        chosen = [name for name in able if name in dense or not dense] * (not adapter.targets)
        for end in adapter.targets or ():
            if not (named := [name for name in able if f".{name}".endswith(f".{end}")]):
                hint = suggest(end, dict.fromkeys(name.rpartition(".")[2] for name in able))
                raise InputError(f"adapter.targets: no layer to adapt ends in '{end}'. {hint}")
            chosen += named
        return LoraConfig(
            r=adapter.rank,
            lora_alpha=adapter.alpha or 2 * adapter.rank,  # type: ignore[arg-type]
            lora_dropout=adapter.dropout,
            target_modules=chosen,
            fan_in_fan_out=any(isinstance(able[name], Conv1D) for name in chosen),
            **options,
        )


def auto_class(schema: Schema) -> str:
    if schema.task == "language-model":
        return "AutoModelForCausalLM"
    return f"AutoModelFor{'Sequence' if schema.is_text else 'Image'}Classification"


def load(base: Base, schema: Schema, outputs: int, dtype: str = "float32") -> Loaded:
    """Fresh weights are drawn from PyTorch's global generator."""
    import transformers

    config = base.load(transformers.AutoConfig)
    if classifies := schema.task != "language-model":
        names = schema.classes or schema.targets or ()
        config.id2label = dict(
            enumerate(names if len(names) == outputs else map(str, range(outputs)))
        )
        config.label2id = {name: number for number, name in config.id2label.items()}
        problem = _PROBLEMS.get(schema.task or "")
        config.problem_type = f"{problem}_classification" if problem else "regression"
    if schema.is_text:
        config.pad_token_id = load_tokenizer(base).pad_token_id
    network, found = base.load(
        getattr(transformers, auto_class(schema)),
        config=config,
        dtype=getattr(torch, dtype),
        use_safetensors=True,
        ignore_mismatched_sizes=classifies,
        output_loading_info=True,
    )
    named = dict(network.named_parameters())
    fresh = {*found["missing_keys"], *(each[0] for each in found["mismatched_keys"])} & named.keys()
    body = f"{network.base_model_prefix}."
    heads = {name.partition(".")[0] for name in named if not name.startswith(body)}
    headless = classifies and any(not name.startswith(body) for name in found["missing_keys"])
    bypassed = _bypass_pooler(network) if headless else ()
    loaded = Loaded(network, frozenset(fresh), (*sorted(heads), *bypassed) * classifies, bypassed)
    if lacking := sorted(name for name in fresh if not loaded.in_head(name)):
        raise InputError(
            f"model.name: {base.source} lacks weights that {type(network).__name__} needs, such as "
            f"{lacking[0]}. Is it a model for this task?"
        )
    return loaded


def _bypass_pooler(network: Any) -> tuple[str, ...]:
    """BERT's pooler was trained for another head, or never, and a new head learns slowly on it."""
    found = []
    for path, layer in network.base_model.named_modules(prefix=network.base_model_prefix):
        if "pooler" in path.split(".") and isinstance(layer, nn.Linear):
            nn.init.eye_(layer.weight)
            nn.init.zeros_(layer.bias)
            found.append(path)
    return tuple(found)


def head_has_bias(base: Base, schema: Schema) -> bool:
    import transformers

    config, kind = base.load(transformers.AutoConfig), getattr(transformers, auto_class(schema))
    with blamed(base.source), torch.device("meta"):
        layers = kind.from_config(config, trust_remote_code=False).modules()
    return [layer.bias is not None for layer in layers if isinstance(layer, nn.Linear)][-1]


def load_tokenizer(base: Base) -> Any:
    from transformers import AutoTokenizer

    if not any(
        next(base.folder.glob(each), None) for each in ("tokenizer.json", "vocab.*", "*.model")
    ):
        raise InputError(f"model.name: {base.source} has no tokeniser, and the inputs are text")
    tokenizer = base.load(AutoTokenizer, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_processor(base: Base) -> Any:
    """Pillow's, so that results do not depend on whether torchvision is installed."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    if not (base.folder / "preprocessor_config.json").is_file():
        raise InputError(
            f"model.name: {base.source} has no image processor, and the inputs are images"
        )
    processor, resized = base.load(AutoImageProcessor, backend="pil"), {}
    for key in ("size", "crop_size") if base.settings.size else ():
        if sides := processor.to_dict().get(key):
            resized[key] = {side: base.settings.size for side, own in dict(sides).items() if own}
    return base.load(AutoImageProcessor, backend="pil", **resized) if resized else processor
