"""Hosts in closed network namespaces: a bridge joins them, and no route leads out."""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager

import pytest
from processes import eventually

PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
PROGRAMS = "ip", "vde_switch", "wirefilter"
needs_root = pytest.mark.skipif(
    os.geteuid() != 0 or not all(shutil.which(name, path=PATH) for name in PROGRAMS),
    reason=f"It needs root, and {', '.join(PROGRAMS)}",
)


def ip(words):
    subprocess.run([shutil.which("ip", path=PATH), *words.split()], check=True)


class Network:
    def __init__(self, hosts):
        self._numbers = {host: number for number, host in enumerate(["switch", *hosts])}

    def namespace(self, host):
        return f"fedloom-{os.getpid()}-{self._numbers[host]}"

    def address(self, host):
        return f"10.77.0.{self._numbers[host]}"

    def within(self, host):
        return shutil.which("ip", path=PATH), "netns", "exec", self.namespace(host)

    def set_link(self, host, state):
        ip(f"-n {self.namespace('switch')} link set port{self._numbers[host]} {state}")


@contextmanager
def closed_network(hosts, folder, faults):
    """The first host's link passes through wirefilter, whose options are ``faults``."""
    net = Network(hosts)
    switch = f"-n {net.namespace('switch')}"
    with ExitStack() as stack:
        for host in "switch", *hosts:
            ip(f"netns add {net.namespace(host)}")
            stack.callback(ip, f"netns delete {net.namespace(host)}")
            ip(f"-n {net.namespace(host)} link set lo up")
        for bridge in "near", "far":
            ip(f"{switch} link add {bridge} up type bridge")
            ip(f"{switch} tuntap add tap{bridge} mode tap")
            ip(f"{switch} link set tap{bridge} master {bridge} up")
        for number, host in enumerate(hosts, 1):
            own, bridge = net.namespace(host), "near" if number == 1 else "far"
            ip(f"{switch} link add port{number} type veth peer name eth0 netns {own}")
            ip(f"{switch} link set port{number} master {bridge} up")
            ip(f"-n {own} address add {net.address(host)}/24 dev eth0")
            ip(f"-n {own} link set eth0 up")
        for command in (
            ["vde_switch", "--hub", "--tap", "tapnear", "--sock", folder / "hub"],
            ["wirefilter", "-v", f"{folder / 'hub'}:tap://tapfar", *faults],
        ):
            # Both end when their input does.
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
            process = stack.enter_context(
                subprocess.Popen([*net.within("switch"), *command], **streams)
            )
            stack.callback(process.kill)
            eventually((folder / "hub/ctl").exists, 20)
        yield net
