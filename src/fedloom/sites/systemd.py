"""A systemd unit that keeps a party's `serve` running."""

import getpass
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.sites.approval import Approvals
from fedloom.sites.deployment import Member, Party

_UNIT = """\
# Save this as /etc/systemd/system/fedloom.service, and run: systemctl enable --now fedloom
[Unit]
Description=fedloom {role}
Wants=network-online.target
After=network-online.target

[Service]
User={user}
ExecStart={command}
{environment}# A site behind a proxy puts HTTPS_PROXY=... into this file.
EnvironmentFile=-/etc/default/fedloom
Restart=on-failure
RestartSec=5
# Status 2 is a mistake in the input, which a restart does not mend.
RestartPreventExitStatus=2
UMask=0077
NoNewPrivileges=true
ProtectSystem=strict
ProtectHome=read-only
ReadWritePaths={folder}
PrivateTmp=true
ProtectKernelTunables=true
ProtectKernelModules=true
ProtectControlGroups=true
RestrictAddressFamilies=AF_INET AF_INET6 AF_UNIX AF_NETLINK
{capabilities}
[Install]
WantedBy=multi-user.target"""


def unit(
    party: Party, data: Path | None, overrides: Mapping[str, Any], device: str, approval: str | None
) -> str:
    command = [sys.executable, "-m", "fedloom", "serve", str(party.folder)]
    variables = {}
    if site := isinstance(party, Member):
        approval = (approval or Approvals(party.folder).mode) or "none"
        command += ["--data", str(data), "--device", device, "--approval", approval]
        command += [w for key, v in overrides.items() for w in ("--set", f"{key}={_toml(v)}")]
        # The site's folder is the only one that the service can write.
        variables["FEDLOOM_DATA"] = str(party.folder / "cache")
    low_port = not site and int(party.address.rpartition(":")[2]) < 1024
    return _UNIT.format(
        role="site" if site else "coordinator",
        user=getpass.getuser(),
        command=" ".join(_quoted(word).replace("$", "$$") for word in command),
        environment="".join(f"Environment={_quoted(f'{k}={v}')}\n" for k, v in variables.items()),
        folder=_quoted(str(party.folder)),
        capabilities="AmbientCapabilities=CAP_NET_BIND_SERVICE\n" * low_port,
    )


def _quoted(word: str) -> str:
    """systemd reads the escapes of a JSON string, and expands what follows a per cent sign."""
    return json.dumps(word, ensure_ascii=False).replace("%", "%%")


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{json.dumps(k)} = {_toml(v)}' for k, v in value.items())}}}"
    return json.dumps(value, ensure_ascii=False, default=str)
