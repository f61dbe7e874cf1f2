"""What a site checks before it takes part. Each finding that is not good has its remedy."""

import ssl
import time
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest, SendNodeHeartbeatResponse

from fedloom.errors import InputError
from fedloom.sites import fleet
from fedloom.sites.assembly import own_data
from fedloom.sites.deployment import Member
from fedloom.sites.link import Broken, Link, clock_problem
from fedloom.sites.policy import Policy
from fedloom.sites.reading import SiteData, doubts

_CLOSE_SECONDS, _EXPIRY_DAYS = 5, 30
_SUBJECTS = "proxy", "connection", "certificate", "key", "clock", "versions"


class Finding(NamedTuple):
    subject: str
    verdict: str
    """good, warning, failed or not checked."""
    text: str


def data_notes(member: Member, data: SiteData) -> list[str]:
    """Raises `InputError` for data that does not fit the agreement or the policy."""
    dataset, _ = own_data(data.experiment(member.settings, member.name), member.name)
    Policy.read(member.folder).check_data(dataset, samples := len(dataset.train))
    fits = f"{data.path.name} fits the schema, and has {samples:,} samples to train on."
    return [f"{member.name}: {fits}", *dataset.notes, *doubts(dataset)]


def findings(member: Member, data: SiteData) -> list[Finding]:
    with closing(Link(member)) as link:
        found = {each.subject: each for each in _of_the_link(member, link)}
    every = [found.get(s) or Finding(s, "not checked", "Mend the above first.") for s in _SUBJECTS]
    try:
        notes = data_notes(member, data)
    except InputError as error:
        return [*every, Finding("data", "failed", str(error))]
    return [*every, Finding("data", "good", " ".join(notes))]


def _of_the_link(member: Member, link: Link) -> Iterator[Finding]:
    """A later finding on a subject replaces an earlier one."""
    yield Finding("proxy", "good", f"Through {link.proxy}." if link.proxy else "None is used.")
    broken = None
    try:
        link.call("send-node-heartbeat", SendNodeHeartbeatRequest(), SendNodeHeartbeatResponse)
        yield Finding("key", "good", f"The coordinator knows it as that of {member.name}.")
    except Broken as error:
        broken = error
    if link.certificate or (broken and broken.subject == "certificate"):
        yield Finding("connection", "good", f"{member.address} answers.")
    if link.certificate:
        days = (ssl.cert_time_to_seconds(link.certificate["notAfter"]) - time.time()) / 86400
        soon, text = days < _EXPIRY_DAYS, f"It matches ca.crt, and lasts {days:,.0f} more days."
        remedy = " Ask the coordinator to renew it." * soon
        yield Finding("certificate", "warning" if soon else "good", text + remedy)
    if (ahead := link.clock_ahead) is not None:
        close = abs(ahead) <= _CLOSE_SECONDS
        text = f"Within {_CLOSE_SECONDS} s of the coordinator's." if close else clock_problem(ahead)
        yield Finding("clock", "good" if close else "warning", text)
    if broken:
        yield Finding(broken.subject, "failed", str(broken))
    elif (theirs := link.headers.get(fleet.VERSION_HEADER)) == fleet.OWN_VERSION:
        yield Finding("versions", "good", f"Both run fedloom {theirs}.")
    else:
        text = (
            f"This is fedloom {fleet.OWN_VERSION}, and the coordinator has {theirs or 'another'}."
        )
        yield Finding("versions", "failed", f"{text} Install the same.")
