"""Carrying out a zoo in a folder: from the start, or from the shards that are there."""

import hashlib
import json
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.embeddings.settings import EmbeddingSettings, is_a_model
from fedloom.engine.parcel import Parcel
from fedloom.engine.world import World
from fedloom.errors import InputError, RunError
from fedloom.experiment.assemble import Assembly, Given
from fedloom.experiment.dealing import split_data
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import RunFolder, claimed
from fedloom.experiment.hosts import Host
from fedloom.experiment.identity import differences
from fedloom.experiment.observer import Observer
from fedloom.experiment.settings import PARTS, Experiment, ZooSettings
from fedloom.files import write_atomically, write_json
from fedloom.runtimes.local import repeatable
from fedloom.zoos import graph
from fedloom.zoos.classification import classify
from fedloom.zoos.reader import FORMAT, MANIFEST, MARK, START, Zoo, shard_path, write_shard
from fedloom.zoos.release import write_release
from fedloom.zoos.training import Member, head_matrix, is_whole, train_shard

_SHARD_BYTES, _MOST_IN_A_SHARD = 32 << 20, 128
_RECORD = "zoo.json"


@dataclass(frozen=True, eq=False)
class _ZooWorld(World):
    members: tuple[Member, ...] = ()


@dataclass(frozen=True)
class _Shard:
    number: int
    size: int

    def __call__(self, world: Any) -> dict[str, Parcel]:
        members = world.members[self.number * self.size :][: self.size]
        return train_shard(world, list(members))


def build(
    experiment: Experiment,
    given: Given,
    out: Path,
    observer: Observer,
    host: Host,
    restart: bool,
) -> Zoo:
    settings = experiment.zoo or ZooSettings()
    assembly, members = _assembled(experiment, given, settings, host)
    size = sum(tensor.nbytes for tensor in assembly.world.model.initial.values())
    in_a_shard = max(1, min(_MOST_IN_A_SHARD, _SHARD_BYTES // size))
    shards = -(-len(members) // in_a_shard)
    try:
        with claimed(out, MARK, FORMAT), repeatable(assembly.world.device):
            _claim(out, assembly, restart)
            fields = {name: getattr(assembly.world, name) for name in World.__dataclass_fields__}
            fields.update(secret=RunFolder(out).secret(), members=tuple(members))
            world = _ZooWorld(**fields)
            missing = [_Shard(n, in_a_shard) for n in range(shards) if not is_whole(out, n)]
            if (needed := size * min(len(members), len(missing) * in_a_shard)) > shutil.disk_usage(
                out
            ).free:
                raise InputError(f"--out: the models need {needed / 1e9:,.1f} GB, and less is free")
            observer.start(shards - len(missing), shards, f"A zoo of {len(members):,} models")
            with host.runtime(world, len(missing), observer) as runtime:
                while jobs := missing[: runtime.workers]:
                    missing = missing[len(jobs) :]
                    for job, files in zip(jobs, runtime.map(jobs), strict=True):
                        for kind, content in files.items():
                            write_shard(shard_path(out, job.number, kind), content.open())
                    observer.round({"round": shards - len(missing)})
            return _finished(out, world, assembly.experiment, settings, in_a_shard)
    except OSError as error:
        raise RunError(f"The zoo in {out} stopped: {error}. Run it again to resume.") from error


def _assembled(
    experiment: Experiment, given: Given, settings: ZooSettings, host: Host
) -> tuple[Assembly, list[Member]]:
    table = experiment.table(defaults=False)
    ignored = "method", "rounds", "clients_per_round", "topology", "class_bias", *PARTS
    table = {key: value for key, value in table.items() if key not in ignored}
    table["method"] = {"name": "local"}
    if "model" not in table and given.model is None:
        table["model"] = {"name": "linear"}
        embedding = experiment.embedding or EmbeddingSettings()
        wants_one = experiment.partition.is_modelnet or experiment.embedding is not None
        if wants_one and is_a_model(embedding.backbone):
            table["embedding"] = {"features": True} | table.get("embedding", {})
    kinds = list(dict.fromkeys(kind.strip().lower() for kind in settings.variants))
    if len(kinds) > 1 and (experiment.partition.planted or experiment.partition.withdrawn):
        raise InputError("zoo.variants: planted groups and withdrawals go with one partition only")
    files = [read_experiment(table, {"partition.kind": kind}) for kind in kinds]
    first, *others = files or [read_experiment(table)]
    assembly, members = host.assemble(first, given), []
    if (world := assembly.world).dataset.schema.std is None:
        raise InputError(
            "data.schema: a zoo's clients exchange nothing, so declare mean and std. "
            "`fedloom init` writes them."
        )
    named = "classes" in world.dataset.learnt and not all(map(str.isdigit, world.dataset.classes))
    if "private" in settings.release and (named or "columns" in world.dataset.learnt):
        raise InputError(
            "zoo.release: the classes or columns were read from the clients' data, and would give "
            "it away. Declare them in data.schema, from public knowledge."
        )
    variants = {assembly.experiment.partition.kind: world.clients}
    for other in (read_experiment(each, {"embedding.features": False}) for each in others):
        variants[other.partition.kind] = split_data(other, given.data)[1]
    for kind, clients in variants.items():
        prefix = f"{kind}/" * bool(others)
        members += [Member(prefix + name, kind, name, clients) for name in clients.names]
    rows = hashlib.sha256()
    for member in members:
        rows.update(member.id.encode() + member.clients.train[member.name].tobytes())
    return replace(assembly, digests=assembly.digests | {"partition": rows.hexdigest()}), members


def _claim(out: Path, assembly: Assembly, restart: bool) -> None:
    folder, settings = RunFolder(out), assembly.experiment.table(defaults=True)
    if (out / _RECORD).exists() and not restart:
        old = folder.read_json(_RECORD)
        found = differences(old["settings"], old["digests"], settings, assembly.digests, ())
        if found:
            raise InputError(
                f"{out} holds another zoo: {'; '.join(found)}. "
                "Choose another --out, or replace it with --restart."
            )
        return
    write_json(out / "summary.json", {MARK: FORMAT})
    releases = (path.name for path in out.glob("release-*"))
    folder.remove(MANIFEST, "models", "index", "audit", "report.html", ".secret-key", *releases)
    write_json(out / _RECORD, {"settings": settings, "digests": assembly.digests})
    write_shard(out / START, assembly.world.model.initial)


def _finished(
    out: Path, world: _ZooWorld, experiment: Experiment, settings: ZooSettings, in_a_shard: int
) -> Zoo:
    members, shards = list(world.members), -(-len(world.members) // in_a_shard)
    columns = (
        graph.column(out, range(shards), n).numpy() for n in ("accuracy", "samples", "counts")
    )
    models: list[dict[str, Any]] = []
    for member, accuracy, samples, counts in zip(members, *columns, strict=True):
        clusters = member.clients.planted or member.clients.bases
        models.append(
            {"id": member.id, "variant": member.variant, "samples": int(samples)}
            | ({"cluster": clusters[member.name]} if member.name in clusters else {})
            | {"accuracy": round(float(accuracy), 6), "classes": np.flatnonzero(counts).tolist()}
        )
    model = experiment.model.model_dump(mode="json", exclude={"weights"}, exclude_none=True)
    manifest = {
        MARK: FORMAT,
        "model": model | {"name": Path(model["name"]).name},
        "classes": world.dataset.classes,
        "head": head_matrix(world.model),
        "models_in_a_shard": in_a_shard,
        "models": models,
    }
    write_atomically(out / MANIFEST, json.dumps(manifest, ensure_ascii=False))
    zoo, near = Zoo(out), graph.nearest(out, shards, in_a_shard, settings.neighbours)
    earlier = zoo.summary.get("releases", {})
    summary = {
        MARK: FORMAT,
        "models": len(models),
        "accuracy": float(np.mean([model["accuracy"] for model in models])),
        "edges": graph.write_graph(out / "graph.graphml", models, *near),
        **graph.against_overlap(out, shards, in_a_shard),
        "classification": classify(graph.column(out, range(shards), "traits").numpy(), models),
        "releases": earlier
        | {f: write_release(world, zoo, members, f, settings) for f in settings.release},
        "notes": list(world.notes),
    }
    write_json(out / "summary.json", summary)
    return zoo
