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
from fedloom.engine.releases import COPIES
from fedloom.engine.world import World
from fedloom.errors import InputError
from fedloom.experiment.assemble import Assembly, Given
from fedloom.experiment.budget import leaks
from fedloom.experiment.clients import split_data
from fedloom.experiment.file import read_experiment
from fedloom.experiment.folder import SECRET, RunFolder, claimed
from fedloom.experiment.hosts import Host
from fedloom.experiment.identity import differences
from fedloom.experiment.inventory import Inventory, remove_matching
from fedloom.experiment.observer import Observer
from fedloom.experiment.settings import PARTS, Experiment, ZooSettings, finishing_parts, flattened
from fedloom.experiment.upgrades import IMPLIED
from fedloom.files import as_json, write_json
from fedloom.parts.privacy import weak_delta
from fedloom.runtimes.devices import repeatable
from fedloom.zoos import graph
from fedloom.zoos.classification import classify
from fedloom.zoos.reader import FORMAT, MANIFEST, MARK, SHARDS, START, Zoo, shard_path, write_shard
from fedloom.zoos.release import release_log, release_path, remove_release, write_release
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
    with claimed(out, MARK, FORMAT), repeatable(assembly.world.device):
        folder, fresh = RunFolder(out), _claim(out, assembly, restart)
        if (lost_key := folder.secret_fault()) and not fresh:
            observer.note(f"{lost_key}. A new key is drawn, so releases get other ids and noise.")
        fields = {name: getattr(assembly.world, name) for name in World.__dataclass_fields__}
        fields.update(secret=folder.secret(), members=tuple(members))
        world = _ZooWorld(**fields)
        if not _is_there([out / START], observer):
            write_shard(out / START, world.model.initial)
        missing = [
            _Shard(number, in_a_shard)
            for number in range(shards)
            if not _is_there([shard_path(out, number, k) for k in ("models", "index")], observer)
        ]
        needed, same = (
            size * min(len(members), len(missing) * in_a_shard),
            not (missing or lost_key),
        )
        if needed > shutil.disk_usage(out).free:
            raise InputError(f"--out: the models need {needed / 1e9:,.1f} GB, and less is free")
        observer.start(shards - len(missing), shards, f"A zoo of {len(members):,} models")
        with host.runtime(world, len(missing), observer) as runtime:
            while jobs := missing[: runtime.workers]:
                missing = missing[len(jobs) :]
                for job, files in zip(jobs, runtime.map(jobs), strict=True):
                    for kind, content in files.items():
                        write_shard(shard_path(out, job.number, kind), content.open())
                observer.round({"round": shards - len(missing)})
        return _finished(out, world, assembly.experiment, settings, in_a_shard, same, observer)


def _is_there(paths: list[Path], observer: Observer) -> bool:
    wanting = [path for path in paths if not is_whole(path)]
    for path in filter(Path.exists, wanting):
        observer.note(f"{path} is damaged. It is written again.")
    return not wanting


def _assembled(
    experiment: Experiment, given: Given, settings: ZooSettings, host: Host
) -> tuple[Assembly, list[Member]]:
    table = experiment.table(defaults=False)
    finishing = (part.section for part in finishing_parts())
    ignored = "method", "rounds", "clients_per_round", "topology", *finishing, *PARTS
    table = {key: value for key, value in table.items() if key not in ignored}
    table["method"] = {"name": "local"}
    # A zoo stores whole models, with their frozen weights.
    table["model"] = {"send_frozen": True} | table.get("model", {})
    if flattened(table["model"], "model.").keys() <= IMPLIED.keys() and given.model is None:
        table["model"]["name"] = "linear"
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
    world, task = assembly.world, assembly.world.dataset.task
    if not (task.classes and "accuracy" in task.directions):
        raise InputError(
            "task.kind: a zoo describes its models by their classes and their accuracy, and the "
            f"task {task.name} has no accuracy by class. To train a model for each client, use "
            "`fedloom run` with the method local."
        )
    if world.dataset.schema.unscaled:
        raise InputError(
            "data.schema: a zoo's clients exchange nothing, so declare mean and std. "
            "`fedloom init` writes them."
        )
    if "private" in settings.release and (found := leaks(assembly.experiment, world)):
        raise InputError(f"zoo.release: {found}")
    variants = {assembly.experiment.partition.kind: world.clients}
    for other in (read_experiment(each, {"embedding.features": False}) for each in others):
        variants[other.partition.kind] = split_data(other, given.data, given.choice(other))[1]
    for kind, clients in variants.items():
        prefix = f"{kind}/" * bool(others)
        members += [Member(prefix + name, kind, name, clients) for name in clients.names]
    rows = hashlib.sha256()
    for member in members:
        rows.update(member.id.encode() + member.clients.train[member.name].tobytes())
    return replace(assembly, digests=assembly.digests | {"partition": rows.hexdigest()}), members


def _claim(out: Path, assembly: Assembly, restart: bool) -> bool:
    """Whether a new zoo is begun."""
    files, settings = Inventory(out), assembly.experiment.table(defaults=True)
    if ((out / _RECORD).exists() or (out / MANIFEST).exists()) and not restart:
        files.require([_RECORD], "Restore it from a copy, or replace the zoo with --restart.")
        old = json.loads((out / _RECORD).read_bytes())
        found = differences(old["settings"], old["digests"], settings, assembly.digests, ())
        if found:
            raise InputError(
                f"{out} holds another zoo: {'; '.join(found)}. "
                "Choose another --out, or replace it with --restart."
            )
        return False
    RunFolder(out).discard_results()
    Inventory(out).claim("summary.json")
    write_json(out / "summary.json", {MARK: FORMAT})
    Inventory(out).remove(MANIFEST, "graph.graphml", SECRET, *COPIES)
    for kind in "models", "index":
        remove_matching(out / kind, SHARDS)
    for form in "shuffled", "private":
        remove_release(release_path(out, form))
    write_shard(out / START, assembly.world.model.initial)
    Inventory(out).write({_RECORD: as_json({"settings": settings, "digests": assembly.digests})})
    return True


def _finished(
    out: Path,
    world: _ZooWorld,
    experiment: Experiment,
    settings: ZooSettings,
    in_a_shard: int,
    same: bool,
    observer: Observer,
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
    Inventory(out).write({MANIFEST: json.dumps(manifest, ensure_ascii=False)})
    zoo, near = Zoo(out), graph.nearest(out, shards, in_a_shard, settings.neighbours)
    earlier = zoo.summary.get("releases", {})
    notes = list(world.notes)
    if "private" in settings.release:
        world = replace(world, releases=release_log(world, zoo, earlier, same, observer.note))
        notes += weak_delta("zoo.delta", settings.delta, len(members))
    releases = {f: write_release(world, zoo, members, f, settings) for f in settings.release}
    if count := releases.get("private", {}).get("releases"):
        notes.append(f"Epsilon counts all {count} different private releases of this zoo.")
    for note in notes[len(world.notes) :]:
        observer.note(note)
    with Inventory(out).writing("graph.graphml"):
        edges = graph.write_graph(out / "graph.graphml", models, *near)
    summary = {
        MARK: FORMAT,
        "models": len(models),
        "accuracy": float(np.mean([model["accuracy"] for model in models])),
        "edges": edges,
        **graph.against_overlap(out, shards, in_a_shard),
        "classification": classify(graph.column(out, range(shards), "traits").numpy(), models),
        "releases": earlier | releases,
        "notes": notes,
    }
    write_json(out / "summary.json", summary)
    return zoo
