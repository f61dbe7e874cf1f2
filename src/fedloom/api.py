"""Each command as one Python call."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from fedloom.audits import run as auditing
from fedloom.audits.run import Audit
from fedloom.audits.zoo import audit_zoo
from fedloom.data.filenames import recordable
from fedloom.data.labels import fold
from fedloom.data.site_files import named_after_files
from fedloom.embeddings.cache import embedding_on
from fedloom.engine.method import Method, as_method
from fedloom.engine.parts import Part
from fedloom.errors import InputError
from fedloom.experiment import export as exporting
from fedloom.experiment import forget as forgetting
from fedloom.experiment import predict as predicting
from fedloom.experiment.assemble import Given
from fedloom.experiment.description.masked import masked_profiles
from fedloom.experiment.description.writing import (
    MINIMUM,
    Description,
    to_describe,
    write_description,
)
from fedloom.experiment.export_folder import export_folder
from fedloom.experiment.file import ExperimentLike, read_experiment
from fedloom.experiment.hosts import Host, RayHost
from fedloom.experiment.observer import Observer
from fedloom.experiment.partition.writing import Partition, write_partition
from fedloom.experiment.reopen import Reopened, reopen
from fedloom.experiment.results import Run
from fedloom.experiment.runner import execute
from fedloom.experiment.settings import Experiment
from fedloom.experiment.starter.writing import write_starter
from fedloom.experiment.threshold import threshold_of
from fedloom.experiment.upgrades import inherited
from fedloom.report.course import remarks
from fedloom.report.progress import ComparisonDisplay, ProgressDisplay, ZooDisplay
from fedloom.report.text import printable
from fedloom.report.tracking import tracked
from fedloom.runtimes.devices import choose_device
from fedloom.settings import suggest
from fedloom.sites.control import flower_host
from fedloom.studies import compare as comparing
from fedloom.studies import demo as showing
from fedloom.studies import reproduce as reproducing
from fedloom.studies.comparison import Comparison
from fedloom.studies.leave_one_out import without_each_site
from fedloom.studies.runs import Runner
from fedloom.tasks import Metric, Task
from fedloom.tasks.choice import Loss
from fedloom.zoos import build as zoos
from fedloom.zoos.reader import MANIFEST, Zoo


def run(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    overrides: Mapping[str, Any] | None = None,
    data: object = None,
    model: nn.Module | None = None,
    method: Method | None = None,
    task: Task | None = None,
    loss: Loss | None = None,
    metrics: Sequence[Metric] = (),
    parts: Sequence[Part] = (),
    workers: int | None = None,
    device: str = "auto",
    runtime: str = "local",
    address: Path | str | None = None,
    restart: bool = False,
    track: Sequence[str] = (),
    tensorboard: bool = False,
    progress: bool = True,
) -> Run:
    """Train, or resume the run that is in ``out``.

    ``experiment`` is a file's path, a dict of the same keys, or an `Experiment`. ``overrides`` has
    dotted keys, as in ``{"train.lr": 0.01}``. The objects from ``data`` to ``parts`` take the
    place of the settings that name them, and are left unchanged. ``runtime`` is local, ray or
    flower. ``address`` is then Ray's head node, or the coordinator's folder of a deployment.
    ``track`` names any of tensorboard, mlflow and wandb to log to. ``tensorboard`` adds the first.

    Raises `InputError` for a mistake in the input, and `RunError` for a run that could not go on.
    """
    settings = _settings(experiment, overrides, out, restart)
    trackers = [*_names(track), *["tensorboard"] * tensorboard]
    with (
        _host(runtime, address, workers, device) as host,
        closing(ProgressDisplay()) as display,
        tracked(display if progress else Observer(), trackers, Path(out)) as observer,
    ):
        settings = settings if restart else host.going_on(settings, Path(out), observer)
        assembly = host.assemble(settings, _given(data, model, method, task, loss, metrics, parts))
        finished = execute(assembly, Path(out), observer, host, restart)
        for remark in remarks(finished.summary):
            observer.note(remark)
    if not (finished.path / "report.html").exists():
        write_report(finished)
    return finished


def compare(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    methods: Sequence[str | Method],
    seeds: int = 3,
    grid: Mapping[str, Sequence[Any]] | None = None,
    leave_one_out: bool = False,
    overrides: Mapping[str, Any] | None = None,
    data: object = None,
    model: nn.Module | None = None,
    task: Task | None = None,
    loss: Loss | None = None,
    metrics: Sequence[Metric] = (),
    parts: Sequence[Part] = (),
    workers: int | None = None,
    device: str = "auto",
    runtime: str = "local",
    address: Path | str | None = None,
    track: Sequence[str] = (),
    progress: bool = True,
) -> Comparison:
    """Run methods or variants on the same splits and seeds. The first is the baseline.

    ``grid`` repeats the comparison for each combination of its values. ``track`` is as in `run`.
    ``leave_one_out`` trains without each group in turn, and scores on it.
    """
    if leave_one_out and grid:
        raise InputError("--leave-one-out: it cannot go with --grid. Compare variants instead.")
    if leave_one_out and runtime.strip().lower() == "flower":
        raise InputError("--leave-one-out: this needs the sites' data on one machine or cluster")
    settings = _settings(experiment, overrides, out)
    names = _names(methods)
    with (
        _host(runtime, address, workers, device) as host,
        closing(ComparisonDisplay()) as display,
        tracked(display if progress else Observer(), _names(track), Path(out)) as observer,
    ):
        runner = Runner(_given(data, model, None, task, loss, metrics, parts), observer, host)
        pinned = overrides or ()
        if leave_one_out:
            comparison = without_each_site(settings, Path(out), names, seeds, runner, pinned)
        else:
            comparison = comparing.compare(
                settings, Path(out), names, seeds, grid or {}, runner, pinned
            )
    write_report(comparison)
    return comparison


def reproduce(
    paper: str,
    out: Path | str | None = None,
    *,
    scale: str = "cpu",
    only: Sequence[str] = (),
    data: Mapping[str, Path | str] | Path | str | None = None,
    seeds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: str = "auto",
    runtime: str = "local",
    address: Path | str | None = None,
    progress: bool = True,
) -> dict[str, Comparison]:
    """Run a study's headline part, the parts in ``only``, or with ``only=["all"]`` all of them.

    ``data`` points the study's data sets, by name, at local files.
    Each part's summary has ``claims``, with what was measured and a verdict on each.
    """
    folder, parts = recordable(out or f"runs/{paper.lower()}"), {}
    files = data if isinstance(data, Mapping) else {} if data is None else {"": data}
    names = _names(only)
    with _host(runtime, address, workers, device) as host, closing(ComparisonDisplay()) as display:
        runner = Runner(Given(), display if progress else Observer(), host)
        for name, part in reproducing.reproduce(
            paper, folder, scale, names, seeds, files, overrides or {}, runner
        ):
            parts[name] = part
            if "skew" in part.summary:
                _draw(Partition(part.path, part.summary))
            write_report(part)
    return parts


def write_report(folder: Run | Comparison | Path | str, *, style: Path | str | None = None) -> Path:
    """Write the ``report.html`` of a run or a comparison again, and return its path.

    ``style`` restyles the figures. It is a Matplotlib style, by its file or its name.
    """
    # Matplotlib is slow to import, and must not delay a first round.
    from fedloom.report import page

    return page.write_report(_folder(folder), style)


def init(
    data: Path | str | Sequence[Path | str] | Mapping[str, Path | str],
    out: Path | str = "experiment.toml",
    *,
    overrides: Mapping[str, Any] | None = None,
) -> str:
    """Write a commented experiment file that suits the data.

    ``data`` may be a table for each site: a list of files, a dict of them by site, or a folder.
    Returns a description: the role of each column or folder, the classes, and any warnings. Where
    two readings are plausible, an `InputError` asks, and names the ``overrides`` of each answer.
    """
    source: str | dict[str, str]
    if isinstance(data, Path | str):
        recordable(data)
        source = str(data.absolute()) if isinstance(data, Path) else data
    elif isinstance(data, Mapping):
        source = {site: str(Path(file).expanduser()) for site, file in data.items()}
    else:
        source = named_after_files([Path(file).expanduser() for file in data])
    return write_starter(source, Path(out), overrides or {})


def partition(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    overrides: Mapping[str, Any] | None = None,
    data: object = None,
    device: str = "auto",
) -> Partition:
    """Split the data as `run` would, and measure and draw the split."""
    with embedding_on(choose_device(device)):
        split = write_partition(_settings(experiment, overrides, out), data, Path(out))
    _draw(split)
    if "modelnet" in split.summary:
        write_report(split.path)
    return split


def describe(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    minimum: int = MINIMUM,
    overrides: Mapping[str, Any] | None = None,
    data: object = None,
    runtime: str = "local",
    address: Path | str | None = None,
    progress: bool = True,
) -> Description:
    """Describe each column by site and pooled, and point out where a site seems to differ.

    Counts under ``minimum`` are hidden. With ``runtime="flower"``, real sites hide their own.
    """
    if type(minimum) is not int or not 1 <= minimum <= 1_000_000:
        raise InputError("--minimum: give a whole number from 1, which hides nothing, to 1,000,000")
    if runtime.strip().lower() == "ray":
        raise InputError("--runtime: a description needs no cluster. Choose local or flower.")
    settings = to_describe(read_experiment(experiment, overrides))
    with _host(runtime, address, 1, "cpu") as host, closing(ProgressDisplay()) as display:
        observer = display if progress else Observer()
        if settings.secure_aggregation:
            profiles = masked_profiles(host, settings, Given(data), minimum, observer)
        else:
            profiles = host.profiles(settings, Given(data), minimum, recordable(out), observer)
    described = write_description(profiles, minimum, Path(out))
    write_report(described.path)
    return described


def zoo(
    experiment: ExperimentLike,
    out: Path | str,
    *,
    overrides: Mapping[str, Any] | None = None,
    data: object = None,
    model: nn.Module | None = None,
    workers: int | None = None,
    device: str = "auto",
    runtime: str = "local",
    address: Path | str | None = None,
    restart: bool = False,
    progress: bool = True,
) -> Zoo:
    """Train a model for each client and build their graph, or resume the zoo that is in ``out``."""
    if runtime.strip().lower() == "flower":
        raise InputError("--runtime: a zoo collects every client's model, so it is not for sites")
    settings, given = _settings(experiment, overrides, out, restart), Given(data, model)
    with _host(runtime, address, workers, device) as host, closing(ZooDisplay()) as display:
        observer = display if progress else Observer()
        built = zoos.build(settings, given, Path(out), observer, host, restart)
    write_report(built.path)
    return built


def predict(
    run: Run | Path | str,
    inputs: object,
    *,
    out: Path | str | None = None,
    client: str | int | None = None,
    threshold: bool | None = None,
    site: str | None = None,
    max_tokens: int = 100,
    temperature: float = 0.0,
    model: nn.Module | None = None,
    method: Method | None = None,
    task: Task | None = None,
    parts: Sequence[Part] = (),
) -> predicting.Predictions:
    """Label raw samples: a path, an array, a DataFrame, a data set or a list of texts.

    ``run`` may also be an exported ``.safetensors`` file. ``site`` says that a table is written
    as that site's is, under ``data.sites``. ``out`` is a folder for predicted masks.
    ``model`` and ``method`` are needed only if the run was given them as objects.
    ``threshold`` says whether the run's decision threshold gives the labels. By default it does
    if the experiment set a sensitivity or a specificity, or the file was exported with it.
    A language model writes up to ``max_tokens`` after each text: at ``temperature`` 0 the
    likeliest, and otherwise a seeded sample.
    """
    given = _given(None, model, method, task, parts=parts)
    if (path := _folder(run)).is_file():
        predictor = exporting.read_exported(path, model, given.method, task)
        if threshold and not predictor.threshold:
            raise InputError(f"--threshold: {path} has none. Export it again with --threshold.")
        predictor = replace(predictor, threshold=None) if threshold is False else predictor
    else:
        predictor = _trained(path, reopen(path, given), client, threshold)
    if site is not None:
        if fold(site) not in map(fold, sites := predictor.data.sites or {}):
            raise InputError(f"--site: data.sites has no '{site}'. {suggest(site, sites)}")
        predictor = replace(predictor, data=predictor.data.at_site(site))
    inputs = Path(inputs) if isinstance(inputs, str) else inputs
    masks = None if out is None else Path(out)
    return predicting.predict(predictor, inputs, masks, max_tokens, temperature)


def export(
    run: Run | Path | str,
    out: Path | str,
    *,
    client: str | int | None = None,
    threshold: bool | None = None,
    merge: bool = False,
    model: nn.Module | None = None,
    method: Method | None = None,
    task: Task | None = None,
    parts: Sequence[Part] = (),
) -> Path:
    """Write the weights (``.safetensors``), or a program with its preprocessing (``.pt2``).

    ``threshold`` is as in `predict`. With it, a program returns ``label`` and ``probabilities``.
    A pretrained model becomes a folder: an adapter for peft, or with ``merge`` a whole model.
    """
    finished = reopen(_folder(run), _given(None, model, method, task, parts=parts))
    trained = _trained(_folder(run), finished, client, threshold)
    if trained.model.pretrained:
        return export_folder(trained, finished.experiment.adapter, Path(out), merge)
    if merge:
        raise InputError("--merge: this is for a pretrained model's adapter, and the run has none")
    return exporting.export(trained, finished.experiment, Path(out))


def audit(
    run: Run | Zoo | Path | str,
    out: Path | str | None = None,
    *,
    client: str | int | None = None,
    steps: int = 300,
    data: object = None,
    model: nn.Module | None = None,
    method: Method | None = None,
    task: Task | None = None,
    loss: Loss | None = None,
    metrics: Sequence[Metric] = (),
    parts: Sequence[Part] = (),
    progress: bool = True,
) -> Audit:
    """Measure what a run's models and messages reveal, into ``out`` or the run's ``audit`` folder.

    ``steps`` is the length of each inversion. ``data`` is the run's data, if it has moved or was
    an object.
    """
    folder, tell = _folder(run), lambda text: print(printable(text)) if progress else None
    given, source = _moved(_given(data, model, method, task, loss, metrics, parts))
    place = recordable(out or folder / "audit")
    if (folder / MANIFEST).is_file():
        done = audit_zoo(folder, place)
    else:
        done = auditing.audit(folder, place, given, source, client, steps, tell)
    write_report(done.path)
    return done


def forget(
    run: Run | Path | str,
    out: Path | str,
    *,
    client: str | int,
    mode: str = "exact",
    data: object = None,
    model: nn.Module | None = None,
    method: Method | None = None,
    task: Task | None = None,
    loss: Loss | None = None,
    metrics: Sequence[Metric] = (),
    parts: Sequence[Part] = (),
    workers: int | None = None,
    device: str = "auto",
    runtime: str = "local",
    address: Path | str | None = None,
    progress: bool = True,
) -> Run:
    """Write a run without one client's contribution. The result has a ``receipt``.

    ``mode`` is exact, replace or retrain. ``data`` is the run's data, if it has moved or was an
    object. ``runtime`` and ``address`` are as in `run`.
    """
    request = forgetting.Request(
        _folder(run), client, mode, *_moved(_given(data, model, method, task, loss, metrics, parts))
    )
    with _host(runtime, address, workers, device) as host, closing(ProgressDisplay()) as display:
        observer = display if progress else Observer()
        finished = forgetting.forget(request, recordable(out), observer, host)
    write_report(finished)
    return finished


def demo(out: Path | str = "runs/demo", *, progress: bool = True) -> Comparison:
    """A small comparison for each of five needs, on bundled digits. Nothing is downloaded."""
    with closing(Host(1, "cpu")) as host, closing(ComparisonDisplay()) as display:
        runner = Runner(Given(), display if progress else Observer(), host)
        comparison = showing.demo(recordable(out), runner)
    write_report(comparison)
    return comparison


def _settings(
    experiment: ExperimentLike,
    overrides: Mapping[str, Any] | None,
    out: Path | str,
    restart: bool = False,
) -> Experiment:
    """Work that goes on in a folder keeps the defaults that it began with."""
    folder = recordable(out)
    if isinstance(experiment, Path | str):
        recordable(Path(experiment).parent)
    return inherited(read_experiment(experiment, overrides), None if restart else folder)


def _host(
    runtime: str, address: Path | str | None, workers: int | None, device: str
) -> AbstractContextManager[Host]:
    match runtime.strip().lower():
        case "local" if address is None:
            return closing(Host(workers, device))
        case "local":
            raise InputError("--address: this goes with --runtime ray or flower")
        case "ray":
            return closing(RayHost(str(address or "").strip(), workers, device))
        case "flower":
            return closing(flower_host(str(address or "")))
    raise InputError(f"--runtime: choose local, ray or flower, not '{runtime}'")


def _trained(
    path: Path, run: Reopened, client: str | int | None, threshold: bool | None
) -> exporting.TrainedModel:
    trained = run.predictor(client)
    chosen = threshold_of(path, run.experiment, threshold)
    if chosen and client is not None and run.world.personalises:
        raise InputError(
            "--client: the decision threshold was chosen for the global model, and not for a "
            "client's own. Add --no-threshold."
        )
    return replace(trained, threshold=chosen)


def _draw(split: Partition) -> None:
    from fedloom.report.split import draw_partition

    draw_partition(split)


def _given(
    data: object,
    model: nn.Module | None,
    method: Method | None,
    task: Task | None,
    loss: Loss | None = None,
    metrics: Sequence[Metric] = (),
    parts: Sequence[Part] = (),
) -> Given:
    for name, several in (("metrics", metrics), ("parts", parts)):
        if not isinstance(several, list | tuple):
            raise InputError(f"{name}: give a list")
    if not all(isinstance(part, Part) for part in parts):
        raise InputError("parts: give instances of subclasses of fedloom.Part")
    method = None if method is None else as_method("method", method)
    return Given(data, model, method, task, loss, tuple(metrics), tuple(parts))


def _names(given: Sequence[Any]) -> Sequence[Any]:
    return given.split(",") if isinstance(given, str) else given


def _moved(given: Given) -> tuple[Given, str | None]:
    """A path in place of the data says where a finished run's data is now."""
    moved = isinstance(given.data, Path | str)
    return (replace(given, data=None), str(given.data)) if moved else (given, None)


def _folder(result: Run | Comparison | Zoo | Path | str) -> Path:
    return recordable(result if isinstance(result, Path | str) else result.path)
