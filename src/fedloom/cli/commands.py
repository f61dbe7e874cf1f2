"""The commands. Each imports what it needs when it runs, so that ``--help`` is quick."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import fedloom
from fedloom.errors import InputError
from fedloom.report.text import outcome, printable

app = typer.Typer(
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
Device = Annotated[str, typer.Option(metavar="auto|cpu|cuda", help="Where to train.")]
Runtime = Annotated[str, typer.Option(metavar="local", help="Where steps run.")]
Restart = Annotated[bool, typer.Option("--restart", help="Replace the run that is in the folder.")]


@app.command()
def demo(out: Out = Path("runs/demo")) -> None:
    """Train on the bundled digits, with no download, and write a report."""
    _conclude(fedloom.demo(out))


@app.command()
def run(
    file: File,
    out: Out,
    assignments: Assignments = None,
    workers: Workers = None,
    device: Device = "auto",
    runtime: Runtime = "local",
    restart: Restart = False,
) -> None:
    """Train. Run again, it resumes; with more rounds, it goes on."""
    _check_runtime(runtime)
    overrides = _overrides(assignments)
    _conclude(
        fedloom.run(file, out, overrides=overrides, workers=workers, device=device, restart=restart)
    )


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


def _check_runtime(runtime: str) -> None:
    if runtime != "local":
        raise InputError(f"--runtime: this version has only local, not '{runtime}'")


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    from fedloom.experiment.file import parse_assignment

    return dict(map(parse_assignment, assignments or ()))


def _conclude(finished: "fedloom.Run") -> None:
    print(printable(f"{outcome(finished.summary)}\nReport: {finished.path / 'report.html'}"))
