"""Times FedAvg with LoRA on MiniLM, against a plain peft loop with a client on each core.

It downloads the model. The texts are made up, and all have one length, so no batch is padded.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import launch
import numpy as np
import pandas as pd
import peft
import torch
import transformers

import fedloom

NAME, TARGETS = "sentence-transformers/all-MiniLM-L6-v2", ["query", "value"]
CLIENTS, STEPS, BATCH, CLASSES, WORDS = 8, 3, 16, 4, 22
_resident: tuple[Any, torch.Tensor, torch.Tensor]


def table() -> pd.DataFrame:
    rng, count = np.random.default_rng(0), CLIENTS * STEPS * BATCH
    words = rng.choice(["card", "money", "late", "where", "bank", "open"], (count + BATCH, WORDS))
    columns = {"text": list(map(" ".join, words)), "label": np.arange(len(words)) % CLASSES}
    return pd.DataFrame(columns | {"split": ["train"] * count + ["test"] * BATCH})


def _train(client: int, weights: list[np.ndarray]) -> list[np.ndarray]:
    model, ids, labels = _resident
    own = [tensor for tensor in model.parameters() if tensor.requires_grad]
    for tensor, start in zip(own, weights, strict=True):
        tensor.data.copy_(torch.from_numpy(start))
    optimizer = torch.optim.AdamW(own, 0.001)
    for batch in (client * STEPS * BATCH + torch.randperm(STEPS * BATCH)).split(BATCH):
        optimizer.zero_grad()
        model(input_ids=ids[batch], labels=labels[batch]).loss.backward()
        optimizer.step()
    return [tensor.detach().numpy().copy() for tensor in own]


def plain(rounds: int, workers: int) -> float:
    """As in fedloom, the base runs without dropout."""
    global _resident
    base = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=CLASSES)
    adapter = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=TARGETS)
    model = peft.get_peft_model(base, adapter)
    rows = table()
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(list(rows.text))["input_ids"]
    _resident = model.eval(), torch.tensor(ids), torch.tensor(rows.label.to_numpy())
    weights, seconds = [t.detach().numpy() for t in model.parameters() if t.requires_grad], []
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        for _ in range(rounds):
            start = time.perf_counter()
            trained = pool.starmap(_train, [(client, weights) for client in range(CLIENTS)])
            weights = [np.mean(each, 0) for each in zip(*trained, strict=True)]
            seconds.append(time.perf_counter() - start)
    return statistics.fmean(seconds[1:])


def ours(rounds: int, workers: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        table().to_csv(file := Path(folder, "texts.csv"), index=False)
        experiment = {
            "rounds": rounds,
            "data": {"source": str(file), "text": "text", "label": "label", "split": "split"},
            "partition": {"kind": "iid", "clients": CLIENTS},
            "model": {"name": f"hf:{NAME}"},
            "adapter": {"kind": "lora", "rank": 8, "targets": TARGETS},
            "train": {"optimizer": "adamw", "lr": 0.001, "batch_size": BATCH},
            "evaluate": {"every": 10**6},
        }
        run = fedloom.run(experiment, Path(folder, "run"), workers=workers, progress=False)
        return statistics.fmean(line["seconds"] for line in run.metrics[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in ("rounds", 4), ("tries", 2), ("workers", 2):
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    options = parser.parse_args()
    torch.set_num_threads(1)
    sizes = options.rounds, options.workers
    tries = [(plain(*sizes), ours(*sizes)) for _ in range(options.tries)]
    theirs, own = map(min, zip(*tries, strict=True))
    row = [f"{theirs:.3f}", f"{own:.3f}", f"{theirs / own:.1f}x"]
    launch.print_table(["Plain loop, s", "fedloom, s", "Speed"], [row])
    print(f"\nMean seconds a round, the best of {options.tries}. Hardware: {launch.hardware()}.")


if __name__ == "__main__":
    main()
