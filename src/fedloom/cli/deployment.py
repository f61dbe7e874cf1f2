"""The commands of a deployment's parties."""

import shlex
import signal
import time
from pathlib import Path
from typing import Annotated, Any

import tomli_w
import typer

import fedloom
from fedloom.cli.commands import Assignments, Device, File, Out, overrides_of
from fedloom.cli.commands import app as app
from fedloom.cli.printing import print_table
from fedloom.errors import RunError
from fedloom.report.text import duration, one_line, printable

Party = Annotated[Path, typer.Argument(help="The coordinator's folder, or a site's.")]


def _file(help: str) -> Any:
    return typer.Option(metavar="FILE", help=help)


@app.command()
def deploy(
    file: File,
    out: Out,
    sites: Annotated[str, typer.Option(metavar="A,B", help="The sites' names.")] = "",
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where sites will reach the coordinator.")
    ] = "",
    control_port: Annotated[int, typer.Option(help="Where runs reach it, on loopback.")] = 9093,
    assignments: Assignments = None,
    own_keys: Annotated[
        bool, typer.Option("--own-keys", help="Each site makes its key itself.")
    ] = False,
    authority: Annotated[
        Path | None, _file("Your own certificate authority's certificate.")
    ] = None,
    certificate: Annotated[Path | None, _file("The coordinator's, from that authority.")] = None,
    certificate_key: Annotated[Path | None, _file("The key of that certificate.")] = None,
    add: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Add a site to the deployment in --out."),
    ] = None,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Remove one.")] = None,
    key: Annotated[Path | None, _file("With --add, the public key that the site has made.")] = None,
) -> None:
    """Write the keys, settings and commands for running between real sites, or change the sites."""
    commands = fedloom.deploy(
        file,
        out,
        sites=sites.split(",") if sites else (),
        address=address,
        control_port=control_port,
        overrides=overrides_of(assignments),
        own_keys=own_keys,
        authority=authority,
        certificate=certificate,
        certificate_key=certificate_key,
        add=[name for each in add or () for name in each.split(",")],
        remove=[name for each in remove or () for name in each.split(",")],
        key=key,
    )
    print(printable(f"Wrote {out}. Each party's commands are in {commands}"))
    if add or remove:
        print(
            one_line(f"For secure aggregation, send {out / 'coordinator/peers.txt'} to all sites.")
        )


@app.command()
def serve(
    folder: Party,
    data: Annotated[Path | None, typer.Option(metavar="PATH", help="A site's own data.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="How a site's table is written: data.encoding=cp1252.",
        ),
    ] = None,
    device: Device = "auto",
    approval: Annotated[
        str | None,
        typer.Option(
            metavar="none|code|every-run", help="What this site must approve. It is remembered."
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Only test the site's connection and data.")
    ] = False,
    systemd: Annotated[
        bool, typer.Option("--systemd", help="Only print a systemd unit for this command.")
    ] = False,
) -> None:
    """Run the coordinator or a site of a deployment, until interrupted."""
    # A service manager's stop then tidies up, as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        fedloom.serve(
            folder,
            data=data,
            overrides=overrides_of(assignments),
            device=device,
            approval=approval,
            check=check,
            systemd=systemd,
        )
    finally:
        signal.signal(signal.SIGTERM, before)


@app.command()
def approve(
    folder: Annotated[Path, typer.Argument(help="A site's folder.")],
    id: Annotated[str | None, typer.Argument(help="What to decide. Without it, show all.")] = None,
    refuse: Annotated[
        bool, typer.Option("--refuse", help="Refuse it, or withdraw its approval.")
    ] = False,
) -> None:
    """Show the runs that wait for this site's approval, or decide one."""
    proposals = fedloom.approve(folder, id, refuse=refuse)
    if id is not None:
        print(f"{proposals[0].id} is {'refused' if refuse else 'approved'}.")
        return
    for each in proposals:
        covers = "this code, in any run" if each.covers == "code" else "this run, as it is"
        print(one_line(f"== {each.id}: the run {each.run}, among {', '.join(each.sites)}"))
        print(f"An approval covers {covers}. SHA-256: {each.sha256}")
        for title, text in {"Settings": tomli_w.dumps(each.settings), **each.code}.items():
            print(one_line(f"-- {title}"))
            # The margin keeps a file's text from passing for this command's own.
            for number, line in enumerate(text.rstrip("\n").split("\n"), 1):
                print(one_line(f"{number:5} | {line.expandtabs()}"))
        command = one_line(f"fedloom approve {shlex.quote(str(folder))} {each.id}")
        print(f"To approve it: {command}\nTo refuse it:  {command} --refuse\n")
    if not proposals:
        print("Nothing waits for approval.")


@app.command()
def log(folder: Party) -> None:
    """Show what was asked of a site and what left it, or the coordinator's own record."""
    from fedloom.sites.entries import in_words

    found = fedloom.log(folder)
    for entry in found.entries:
        print(one_line(in_words(entry)))
    for run in dict.fromkeys(each["run"] for each in found.entries if "run" in each):
        down, up = found.traffic(run).values()
        print(one_line(f"{run}: {down:,} bytes of requests, and {up:,} bytes of replies."))
    if found.fault:
        raise RunError(found.fault)
    latest = f" Its latest hash is {found.entries[-1]['hash']}" if found.entries else ""
    print(f"The log has {len(found.entries):,} lines, and its chain of hashes is whole.{latest}")


@app.command()
def status(folder: Party) -> None:
    """Show which sites are connected, or a site's own state."""
    found = fedloom.status(folder)
    if "site" in found:
        state = "connected" if found["connected"] else "not connected"
        print(one_line(f"{found['site']} is {state if found['serving'] else 'not being served'}."))
        print(
            f"Approval: {found['approval']}. Waiting: {', '.join(found['waiting']) or 'nothing'}."
        )
        limit, delta = found["policy"]["epsilon"], found["policy"]["delta"]
        of = f" of {limit:g}" if limit else ""
        print(
            f"Its private runs have spent epsilon {found['epsilon']:.3g}{of}, at delta {delta:g}."
        )
    elif not found["serving"]:
        print("The coordinator is not being served.")
    else:
        print_table([["Site", "State", "Doing", "Version"], *map(_row, found["sites"].items())])


def _row(site: tuple[str, dict[str, Any]]) -> list[str]:
    name, own = site
    state = "has not connected"
    if since := own["since"] or own["last_heard"]:
        state = (
            f"{'connected' if own['connected'] else 'offline'} for {duration(time.time() - since)}"
        )
    doing = own["run"] and own["run"] + " (past its deadline)" * own["late"]
    return [name, state, doing or "", own["version"]]
