"""Small random models in transformers' format, and data that they can learn."""

from functools import cache

import numpy as np
import pandas as pd
import torch

import fedloom

TOPICS = {
    "food": ["bread", "soup", "cheese", "apple"],
    "sport": ["goal", "team", "race", "ball"],
    "sky": ["rain", "cloud", "wind", "snow"],
}
FILLERS = ["the", "a", "and", "is", "very", "today"]
SPECIAL = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "<end>", "<user>", "<bot>"
WORDS = [*SPECIAL, *FILLERS, *TOPICS, *(word for words in TOPICS.values() for word in words)]
CHAT = "{% for m in messages %}<user> {{ m.content }} {% endfor %}<bot>"
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WIDE = {"intermediate_size": 32, "initializer_range": 0.3}


def sentences(count=120):
    rng, rows = np.random.default_rng(0), []
    for row in range(count):
        topic = list(TOPICS)[row % 3]
        words = [*rng.choice(TOPICS[topic], 2), *rng.choice(FILLERS, rng.integers(1, 6))]
        text = " ".join(rng.permutation(words))
        site = ("Lyon", "Oslo", "São Paulo")[row // 3 % 3]
        rows.append({"text": text, "topic": topic, "cost": 100.0 + 10 * (row % 3), "site": site})
    return pd.DataFrame(rows)


def pictures(count=48):
    labels = np.arange(count) % 3
    images = np.random.default_rng(0).integers(100, size=(count, 12, 12, 3), dtype=np.uint8)
    images[np.arange(count), :, :, labels] += 150
    return {"train_images": images, "train_labels": labels}


def _tokenizer(bert):
    import tokenizers
    import transformers

    own = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    own.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if bert:
        own.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {"pad_token": "[PAD]"} if bert else {"eos_token": "<end>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own, **special)


@cache
def tiny(kind, root):
    """Returns the model's name."""
    import transformers as hf

    text = {"vocab_size": len(WORDS), "max_position_embeddings": 32}
    networks = {
        "bert": lambda: hf.BertModel(hf.BertConfig(**SIZES, **WIDE, **text)),
        "distilbert": lambda: hf.DistilBertModel(
            hf.DistilBertConfig(**SIZES, **text, hidden_dim=32, initializer_range=0.3)
        ),
        "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, **text, initializer_range=0.3)),
        "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, **WIDE, **text)),
        "masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **WIDE, **text)),
        "vit": lambda: hf.ViTModel(hf.ViTConfig(**SIZES, **WIDE, image_size=32, patch_size=8)),
        "resnet": lambda: hf.ResNetModel(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
        ),
    }
    with torch.random.fork_rng():
        torch.manual_seed(0)
        networks[kind]().save_pretrained(folder := root / kind)
    if kind in ("vit", "resnet"):
        hf.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    else:
        tokenizer = _tokenizer(kind.endswith("bert"))
        tokenizer.chat_template = CHAT if kind == "llama" else None
        tokenizer.save_pretrained(folder)
    return f"hf:{folder}"


class Lab:
    """Experiments on the tiny models. ``what`` is topic, cost, reply or pictures."""

    def __init__(self, root, folder):
        self.root, self.folder, self._count = root, folder, 0
        sentences().to_csv(folder / "texts.csv", index=False)
        np.savez(folder / "pictures.npz", **pictures())

    def experiment(self, kind="bert", what="topic", adapter="lora"):
        roles = {"response": "topic"} if what == "reply" else {"label": what}
        data = {"source": str(self.folder / "texts.csv"), "text": "text", **roles}
        return {
            "rounds": 2,
            "data": {"source": str(self.folder / "pictures.npz")} if what == "pictures" else data,
            "partition": {"clients": 3},
            "model": {"name": tiny(kind, self.root)},
            "train": {"optimizer": "adam", "lr": 0.02, "batch_size": 16},
            "evaluate": {"every": 100},
            **({"adapter": {"kind": adapter, "rank": 2}} if adapter else {}),
            **({"task": {"kind": "regression"}} if what == "cost" else {}),
        }

    def run(self, *which, out=None, workers=1, **overrides):
        """In the overrides, two underscores stand for a dot."""
        self._count += 1
        return fedloom.run(
            self.experiment(*which),
            self.folder / (out or f"run-{self._count}"),
            overrides={key.replace("__", "."): value for key, value in overrides.items()},
            workers=workers,
            progress=False,
        )
