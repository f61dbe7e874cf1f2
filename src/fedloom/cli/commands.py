"""The commands. Each imports what it needs when it runs, so that ``--help`` is quick."""

import json
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
import typer.core

import fedloom
from fedloom.cli.printing import ask, conclude, conclude_comparison, conclude_demo, print_table
from fedloom.data.questions import Question
from fedloom.errors import RunError
from fedloom.report.text import description_verdict, one_line, printable, skew

# Where Rich is installed, Typer escapes brackets for it, even in help that is printed without it.
typer.core.HAS_RICH = False


class _Commands(typer.core.TyperGroup):
    """Click 8.5 erases the help that Typer 0.20 gives an argument, so it is put back."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for command in self.commands.values():
            for each in command.params:
                if isinstance(each, typer.core.TyperArgument):
                    each.help = get_args(command.callback.__annotations__[each.name or ""])[1].help


app = typer.Typer(
    cls=_Commands,
    help="A federated-learning workbench.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

File = Annotated[Path, typer.Argument(help="The experiment file.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in train.lr=0.01."),
]
Workers = Annotated[int | None, typer.Option(help="Processes. By default, one for each core.")]
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda|mps", help="Where to train.")]
Runtime = Annotated[str, typer.Option(metavar="local|ray|flower", help="Where steps run.")]
Address = Annotated[
    str | None, typer.Option(help="Ray's head node, or for Flower the coordinator's folder.")
]
Folder = Annotated[Path, typer.Argument(help="A finished run's folder.")]
Client = Annotated[str | None, typer.Option(metavar="ID", help="Whose model, if each has its own.")]
Threshold = Annotated[
    bool | None,
    typer.Option(
        help="Label by the threshold that was chosen on validation data. By default, only if the "
        "experiment set evaluate.sensitivity or specificity."
    ),
]
Moved = Annotated[Path | None, typer.Option(metavar="PATH", help="The data, if it has moved.")]
Track = Annotated[
    str, typer.Option(metavar="A,B", help="Also log to any of tensorboard, mlflow and wandb.")
]
Restart = Annotated[bool, typer.Option("--restart", help="Replace the run that is in the folder.")]


@app.command()
def demo(out: Out = Path("runs/demo")) -> None:
    """Show what the five papers' methods are for, on bundled digits, and write a report."""
    conclude_demo(fedloom.demo(out))


@app.command()
def init(
    data: Annotated[
        list[str],
        typer.Argument(help="A file, a folder, a catalogue name, or a table for each site."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path(
        "experiment.toml"
    ),
    label: Annotated[
        list[str] | None, typer.Option(help="A table's label column. Repeat it for several.")
    ] = None,
    group: Annotated[str | None, typer.Option(help="A table's column of sites.")] = None,
    assignments: Assignments = None,
) -> None:
    """Look at your data, and write a commented experiment file that suits it."""
    from fedloom.experiment.file import read_experiment

    named = {"data.label": label[0] if label and not label[1:] else label, "data.group": group}
    overrides = {key: value for key, value in named.items() if value} | overrides_of(assignments)
    while True:
        try:
            print(printable(fedloom.init(data if data[1:] else data[0], out, overrides=overrides)))
            break
        except Question as question:
            if not (sys.stdin and sys.stdin.isatty()):
                raise
            overrides |= ask(question)
    file = shlex.quote(str(out))
    if (data[1:] or group) and not read_experiment(out).data.texts:
        print(printable(f"To compare the sites' columns: fedloom describe {file} --out runs/data"))
    print(printable(f"Wrote {out}. Next: fedloom run {file} --out runs/first"))


@app.command()
def run(
    file: File,
    out: Out,
    assignments: Assignments = None,
    workers: Workers = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    address: Address = None,
    restart: Restart = False,
    track: Track = "",
    tensorboard: Annotated[
        bool, typer.Option("--tensorboard", help="The same as --track tensorboard.")
    ] = False,
) -> None:
    """Train. Run again, it resumes; with more rounds, it goes on."""
    overrides = overrides_of(assignments)
    conclude(
        fedloom.run(
            file,
            out,
            overrides=overrides,
            workers=workers,
            device=device,
            runtime=runtime,
            address=address,
            restart=restart,
            track=track,
            tensorboard=tensorboard,
        )
    )


@app.command()
def partition(
    file: File,
    out: Out,
    assignments: Assignments = None,
    workers: Annotated[int | None, typer.Option(hidden=True)] = None,
    device: Annotated[str, typer.Option(help="Where to compute embeddings.")] = "auto",
    runtime: Annotated[str, typer.Option(hidden=True)] = "local",
    address: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Split the data, and measure and draw the split, with no training."""
    split = fedloom.partition(file, out, overrides=overrides_of(assignments), device=device)
    lines = [*split.summary["notes"], skew(split.summary), f"Picture: {split.path / 'split.png'}"]
    if found := split.summary.get("modelnet"):
        from fedloom.report.split_page import verdict

        lines += [*verdict(found), f"Report: {split.path / 'report.html'}"]
    print(printable("\n".join(lines)))


@app.command()
def describe(
    file: File,
    out: Out,
    minimum: Annotated[int, typer.Option(help="Smaller counts are hidden. 1 hides none.")] = 5,
    assignments: Assignments = None,
    runtime: Annotated[
        str, typer.Option(metavar="local|flower", help="Where the data is.")
    ] = "local",
    address: Annotated[str | None, typer.Option(help="The coordinator's folder.")] = None,
) -> None:
    """Describe the columns by site and pooled, and point out where a site differs."""
    overrides = overrides_of(assignments)
    done = fedloom.describe(
        file, out, minimum=minimum, overrides=overrides, runtime=runtime, address=address
    )
    lines = [*description_verdict(done.summary), f"Report: {done.path / 'report.html'}"]
    print("\n".join(map(one_line, lines)))


@app.command()
def zoo(
    file: File,
    out: Out,
    assignments: Assignments = None,
    workers: Workers = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    address: Address = None,
    restart: Restart = False,
) -> None:
    """Train a model for each client, and build their graph. Run again, it resumes."""
    from fedloom.report.zoo_page import verdict

    overrides = overrides_of(assignments)
    built = fedloom.zoo(
        file,
        out,
        overrides=overrides,
        workers=workers,
        device=device,
        runtime=runtime,
        address=address,
        restart=restart,
    )
    print(printable("\n".join([*verdict(built.summary), f"Report: {built.path / 'report.html'}"])))


@app.command()
def compare(
    file: File,
    out: Out,
    methods: Annotated[
        str, typer.Option(metavar="A,B", help="Methods or variants. The first is the baseline.")
    ],
    seeds: Annotated[int, typer.Option(help="How many seeds to run.")] = 3,
    grid: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Repeat it all for each value.")
    ] = None,
    leave_one_out: Annotated[
        bool, typer.Option("--leave-one-out", help="Train without each site, and score on it.")
    ] = False,
    assignments: Assignments = None,
    workers: Workers = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    address: Address = None,
    track: Track = "",
) -> None:
    """Run methods on the same splits and seeds, tuned alike."""
    from fedloom.experiment.file import parse_grid

    comparison = fedloom.compare(
        file,
        out,
        methods=methods.split(","),
        seeds=seeds,
        grid=dict(map(parse_grid, grid or ())),
        leave_one_out=leave_one_out,
        overrides=overrides_of(assignments),
        workers=workers,
        device=device,
        runtime=runtime,
        address=address,
        track=track,
    )
    conclude_comparison(comparison)
    cells = [cell.summary["methods"].values() for _, cell in comparison.cells()]
    if not any(any(method["runs"]) for cell in cells for method in cell):
        raise RunError("Every run diverged. Try a lower train.lr.")


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(help="A finished run or comparison.")],
    style: Annotated[
        str | None, typer.Option(metavar="FILE|NAME", help="A Matplotlib style for the figures.")
    ] = None,
) -> None:
    """Write report.html again, with its tables and figures."""
    print(printable(f"Report: {fedloom.write_report(folder, style=style)}"))


@app.command()
def reproduce(
    paper: Annotated[str, typer.Argument(help="A study, as `fedloom list` names it.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, runs/PAPER.")] = None,
    scale: Annotated[
        str, typer.Option(metavar="cpu|paper", help="paper is meant for a GPU.")
    ] = "cpu",
    only: Annotated[
        str, typer.Option(metavar="PART", help="Parts, or all. By default, the headline.")
    ] = "",
    seeds: Annotated[int | None, typer.Option(help="By default, the study's own number.")] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="[NAME=]PATH", help="Local files of a data set.")
    ] = None,
    assignments: Assignments = None,
    workers: Workers = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    address: Address = None,
) -> None:
    """Run a study, and print each claim beside what was measured."""
    from fedloom.studies.reproduce import claim_rows

    files = {name: path for name, _, path in (text.rpartition("=") for text in data or ())}
    names = only.split(",") if only else ()
    parts = fedloom.reproduce(
        paper,
        out,
        scale=scale,
        only=names,
        data=files,
        seeds=seeds,
        overrides=overrides_of(assignments),
        workers=workers,
        device=device,
        runtime=runtime,
        address=address,
    )
    for name, part in parts.items():
        count = len(part.summary.get("seeds", ()))
        print(f"{name}, at {scale} scale" + f", with {count} seeds" * bool(count))
        print_table(claim_rows(part.summary["claims"]))
        print(
            printable("\n".join([*part.summary["notes"], f"Report: {part.path / 'report.html'}\n"]))
        )


@app.command()
def predict(
    folder: Annotated[Path, typer.Argument(help="A finished run, or an exported .safetensors.")],
    inputs: Annotated[
        Path | None,
        typer.Argument(metavar="INPUT", help="Samples, in a form like the training data's."),
    ] = None,
    text: Annotated[
        list[str] | None, typer.Option(help="A text or a prompt, in place of INPUT. Repeat it.")
    ] = None,
    client: Client = None,
    threshold: Threshold = None,
    site: Annotated[
        str | None, typer.Option(metavar="NAME", help="The site whose names and codes INPUT has.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="In segmentation, the folder for the masks.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="Of a language model's response.")] = 100,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest tokens.")] = 0.0,
) -> None:
    """Predict new samples, as CSV: id, then the label and probabilities, targets or response."""
    if (inputs is None) == (not text):
        raise fedloom.InputError("Give either INPUT or --text.")
    predictions = fedloom.predict(
        folder,
        text or inputs,
        out=out,
        client=client,
        threshold=threshold,
        site=site,
        max_tokens=max_tokens,
        temperature=temperature,
    )
    for note in predictions.notes:
        print(printable(note), file=sys.stderr)
    if predictions.masks and out is None:
        print("To write the masks as PNG files, add --out DIR.", file=sys.stderr)
    predictions.write_csv(sys.stdout)


@app.command()
def export(
    folder: Folder,
    out: Annotated[
        Path,
        typer.Option(
            metavar="PATH", help="A .safetensors or .pt2 file. For a pretrained model, a folder."
        ),
    ],
    client: Client = None,
    threshold: Threshold = None,
    merge: Annotated[
        bool, typer.Option("--merge", help="Merge the adapter into its base.")
    ] = False,
) -> None:
    """Write the model so that it loads without fedloom."""
    written = fedloom.export(folder, out, client=client, threshold=threshold, merge=merge)
    print(printable(f"Wrote {written}"))


@app.command()
def forget(
    folder: Folder,
    client: Annotated[str, typer.Option(metavar="ID", help="The client to forget.")],
    out: Out,
    mode: Annotated[
        str, typer.Option(metavar="exact|replace|retrain", help="retrain works for every method.")
    ] = "exact",
    data: Moved = None,
    workers: Workers = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    address: Address = None,
) -> None:
    """Write a run without one client's contribution, and a receipt."""
    done = fedloom.forget(
        folder,
        out,
        client=client,
        mode=mode,
        data=data,
        workers=workers,
        device=device,
        runtime=runtime,
        address=address,
    )
    statement = (done.receipt or {})["statement"]
    print(printable("\n".join([*statement, f"Receipt: {done.path / 'receipt.json'}"])))
    conclude(done)


@app.command()
def audit(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="By default, DIR/audit.")] = None,
    client: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Whose samples. By default, up to ten clients'."),
    ] = None,
    steps: Annotated[int, typer.Option(help="Of each gradient inversion.")] = 300,
    data: Moved = None,
) -> None:
    """Measure what a run's models and messages reveal."""
    done = fedloom.audit(folder, out, client=client, steps=steps, data=data)
    print(printable("\n".join([*done.summary["verdict"], f"Report: {done.path / 'report.html'}"])))


@app.command("list")
def list_everything() -> None:
    """Show the methods, models, partitions and data sets, with their settings."""
    for title, entries in fedloom.catalogue().items():
        print(title.capitalize())
        width = max(map(len, entries))
        for name, entry in entries.items():
            print(f"  {name:{width}}  {entry.description}")
            for key, (default, meaning) in entry.settings.items():
                value = "" if default is None else f" = {json.dumps(default)}"
                print(f"  {'':{width}}    {key}{value}: {meaning}")
        print()


def overrides_of(assignments: list[str] | None) -> dict[str, Any]:
    from fedloom.experiment.file import parse_assignment

    return dict(map(parse_assignment, assignments or ()))
