"""A fine-tuned model as a folder that transformers and peft load, without fedloom."""

import logging
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedloom.errors import InputError
from fedloom.experiment.export import TrainedModel
from fedloom.keys import Key, seeded
from fedloom.models.biased import Biased
from fedloom.models.hub.files import Base, blamed, find_base
from fedloom.models.hub.loading import Loaded, auto_class, load, load_processor, load_tokenizer
from fedloom.models.hub.network import Pretrained, for_features, head_and_features
from fedloom.models.lora import AdapterSettings, Shifted
from fedloom.models.model import probe_of

_log = logging.getLogger(__name__)


def export_folder(
    trained: TrainedModel, adapter: AdapterSettings | None, out: Path, merge: bool
) -> Path:
    if out.suffix.lower() in (".safetensors", ".pt2"):
        raise InputError("--out: a pretrained model is exported as a folder. Name one")
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise InputError(f"--out: {out} exists already. Name a new or empty folder.")
    if trained.threshold:
        raise InputError("--threshold: transformers has no place for one. Add --no-threshold.")
    base, schema = find_base(trained.model), trained.schema.features_of or trained.schema
    with seeded(Key()), torch.no_grad():
        loaded, factors, shifted = _restored(trained, base)
        if shifted and not merge:
            _log.warning("This method changes the base too, so the merged model is written.")
        whole = merge or shifted or adapter is None
        options = Pretrained(base, schema, loaded.network, True).options
        with blamed(base.source):
            network = _adapted(loaded, base, adapter, factors) if adapter else loaded.network
            network = network.merge_and_unload() if adapter and whole else network
    reader = load_tokenizer(base) if schema.is_text else load_processor(base)
    if schema.is_text:
        [reader.model_max_length] = schema.shape or ()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent) as temporary:
            draft = Path(temporary) / "model"
            with blamed(base.source):
                network.save_pretrained(draft, **{} if whole else {"save_embedding_layers": False})
                for each in (loaded.network.config, reader):
                    each.save_pretrained(draft)
            text = _readme(trained, base, whole, options, reader)
            (draft / "README.md").write_text(text, encoding="utf-8")
            # safetensors writes files that only their owner can read.
            for file in draft.glob("*.safetensors"):
                shutil.copymode(draft / "README.md", file)
            if out.exists():
                out.rmdir()
            draft.rename(out)
    except OSError as error:
        raise InputError(f"--out: {out} cannot be written: {error.strerror}") from None
    return out


def _restored(trained: TrainedModel, base: Base) -> tuple[Loaded, dict[str, Tensor], bool]:
    """The base with all that was learnt but the LoRA factors, those, and whether it has changed."""
    module, schema, outputs = trained.module, trained.schema, trained.task.outputs
    module, bias = (module.network, module.bias) if isinstance(module, Biased) else (module, 0)
    if source := schema.features_of:
        loaded, state = for_features(base, source, outputs, "float32"), module.state_dict()
        sound = state.keys() <= {"0.weight", "0.bias"}
    else:
        loaded, sound = load(base, schema, outputs), isinstance(module, Pretrained)
    if not sound:
        raise InputError(
            "This method's model is more than one network, so transformers cannot load it. "
            "Predict from the run folder."
        )
    shifts = {p: own for p, own in module.named_modules() if isinstance(own, Shifted)}
    for path, layer in shifts.items():
        weight = loaded.network.get_submodule(path[len("network.") : -len(".base_layer")]).weight
        weight.data = weight + layer.change()
    state = module.state_dict() if source else module.get_submodule("network").state_dict()
    if not source:
        loaded.network.load_state_dict(state, strict=False)
    if loaded.heads:
        whole = Pretrained(base, source or schema, loaded.network, True).eval()
        head = head_and_features(whole, probe_of(source or schema, 1))[0]
        learnt: Any = module.get_submodule("0") if source else head
        scale = getattr(module, "head_scale", 1.0)
        own = bias + (0 if learnt.bias is None else scale * learnt.bias)
        _set_head(head, scale * learnt.weight, own, trained)
    return loaded, {name: own for name, own in state.items() if ".lora_" in name}, bool(shifts)


def _set_head(head: nn.Linear, weight: Tensor, bias: Any, trained: TrainedModel) -> None:
    """With the targets in their own units."""
    scaling = trained.task.scaling if trained.task.standardised else ((0.0,), (1.0,))
    mean, std = map(torch.tensor, scaling)
    offset = bias * std + mean
    if head.bias is None and offset.any():
        raise InputError(
            "This model's head has no bias in transformers, and the run has learnt one. "
            "Predict from the run folder."
        )
    head.weight.data = weight * std[:, None]
    if head.bias is not None:
        head.bias.data = offset


def _adapted(
    loaded: Loaded, base: Base, adapter: AdapterSettings, factors: dict[str, Tensor]
) -> Any:
    from peft import get_peft_model

    # peft saves a head only beside an adapter, so a lone head gets one that changes nothing.
    settings = adapter if factors else AdapterSettings(rank=1)
    config = loaded.lora_config(settings, modules_to_save=list(loaded.heads) or None)
    config.target_modules = config.target_modules if factors else {min(config.target_modules)}
    if not loaded.heads:
        config.task_type = "CAUSAL_LM"
    loaded.network.name_or_path = loaded.network.config.name_or_path = base.source
    network = get_peft_model(loaded.network, config, revision=base.settings.revision)
    for name, tensor in factors.items():
        loaded.network.get_parameter(name).copy_(tensor)
    return network


def _readme(
    trained: TrainedModel, base: Base, whole: bool, options: dict[str, bool], tokeniser: Any
) -> str:
    schema = trained.schema.features_of or trained.schema
    kind, reader = auto_class(schema), "AutoTokenizer" if schema.is_text else "AutoImageProcessor"
    lines = ["import transformers", *["import peft"] * (not whole), "", 'folder = "."']
    if whole:
        lines.append(f"model = transformers.{kind}.from_pretrained(folder)")
    else:
        lines += [
            f"base = transformers.{kind}.from_pretrained(",
            f"    {base.source!r},",
            f"    revision={base.settings.revision!r},",
            "    config=transformers.AutoConfig.from_pretrained(folder),",
            "    ignore_mismatched_sizes=True,",
            ")",
            "model = peft.PeftModel.from_pretrained(base, folder).eval()",
        ]
    lines.append(f"reader = transformers.{reader}.from_pretrained(folder)")
    if schema.task == "language-model":
        lines.insert(0, "import torch")
        use, example = "This prompts it as in training.", _generating(tokeniser, trained)
    else:
        use = "`model.config.id2label` names the outputs."
        inputs = "texts, padding=True, truncation=True" if schema.is_text else "images"
        further = "".join(f", {key}={value}" for key, value in options.items())
        lines[:0] = [] if schema.is_text else ["from PIL import Image"]
        example = [
            'texts = ["Your text."]' if schema.is_text else 'images = [Image.open("yours.png")]',
            f'logits = model(**reader({inputs}, return_tensors="pt"){further}).logits',
        ]
    loading, using = ("\n".join(["```python", *each, "```"]) for each in (lines, example))
    return (
        f"# {'A fine-tuned model' if whole else 'An adapter'}, trained with fedloom\n\n"
        f"Run these lines in this folder, or set `folder` to its path.\n\n{loading}\n\n"
        f"{use}\n\n{using}\n"
    )


def _generating(tokeniser: Any, trained: TrainedModel) -> list[str]:
    """The lines that do what `HubTokeniser.prompts` does, with transformers alone."""
    if trained.data.response and tokeniser.chat_template:
        prompting = [
            'chat = [{"role": "user", "content": text}]',
            "text = reader.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)",
            "ids = reader.encode(text, add_special_tokens=False)",
        ]
    else:
        start = "eos_token_id" if tokeniser.bos_token_id is None else "bos_token_id"
        text = r'text + "\n\n"' if trained.data.response else "text"
        prompting = [f"ids = [reader.{start}, *reader.encode({text}, add_special_tokens=False)]"]
    return [
        'text = "Your prompt."',
        *prompting,
        "options = dict(max_new_tokens=50, do_sample=False, eos_token_id=reader.eos_token_id)",
        "mask = torch.ones(1, len(ids), dtype=torch.long)",
        "tokens = model.generate(torch.tensor([ids]), attention_mask=mask, **options)",
        "tokens = tokens[0, len(ids) :]",
        "print(reader.decode(tokens, skip_special_tokens=True))",
    ]
