"""A deployment whose parties are started by the commands that its README names."""

import shlex

from consortium import SITES, write_consortium

import fedloom
from fedloom.runtimes.addresses import free_port


class Deployment:
    def __init__(self, processes, names=SITES, host="127.0.0.1", within=lambda party: ()):
        """``within`` gives the command that enters a party's network."""
        self.processes, self.folder, self.port = processes, processes.folder, free_port()
        self.file, self.address = write_consortium(self.folder, names), f"{host}:{self.port}"
        self.out, self.control_port, self._within = self.folder / "deployment", free_port(), within
        text = fedloom.deploy(
            self.file, self.out, sites=names, address=self.address, control_port=self.control_port
        ).read_text()
        lines = [shlex.split(line) for line in text.splitlines() if "    fedloom serve" in line]
        self.home, *folders = (self.out / line[2] for line in lines)
        self.folders, self.sites = dict(zip(names, folders, strict=True)), {}
        self._flags = lines[1][5:]
        self.start_coordinator()
        for name in names:
            self.start_site(name)

    def start_coordinator(self):
        self.coordinator = self.processes.fedloom("serve", self.home, within=self._within("hub"))
        self.coordinator.says("Ready")

    def start_site(self, name):
        command = "serve", self.folders[name], "--data", self.folder / f"{name}.csv", *self._flags
        self.sites[name] = self.processes.fedloom(*command, within=self._within(name))

    def start(self, out, settings):
        options = [each for k, v in settings.items() for each in ("--set", f"{k}={v}")]
        command = "run", self.file, "--out", out, "--runtime", "flower", "--address", self.home
        return self.processes.fedloom(*command, *options, within=self._within("hub"))

    def run(self, out, settings):
        place = {"runtime": "flower", "address": self.home}
        return fedloom.run(self.file, out, overrides=settings, progress=False, **place)

    def run_at(self, site, out):
        return self.folders[site] / "runs" / (out / ".name").read_text()


def rounds_done(out):
    path = out / "metrics.jsonl"
    return len(path.read_text().splitlines()) if path.exists() else 0
