"""Across hosts: each packet to or from the hub takes 50 ms, and one in a hundred is lost."""

import pytest
from consortium import SITES, run_locally
from deployed import Deployment, rounds_done
from network import closed_network, needs_root
from processes import eventually

import fedloom

pytestmark = [pytest.mark.remote, pytest.mark.xdist_group("hosts"), needs_root]
FIVE = (*SITES, "Accra", "Pune")
MASKED = {"secure_aggregation.threshold": 0.6, "rounds": 7}


@pytest.fixture(scope="module")
def network(processes):
    with closed_network(["hub", *FIVE], processes.folder, ["-d", "50", "-l", "1"]) as network:
        yield network
        processes.close()


@pytest.fixture(scope="module")
def deployment(processes, network):
    return Deployment(processes, FIVE, network.address("hub"), network.within)


def through_outages(deployment, network, out, settings):
    """A link is cut, a site is killed, and then the coordinator is."""
    running = deployment.start(out, settings)

    def after(rounds):
        eventually(lambda: rounds_done(out) >= rounds or running.poll() is not None)
        assert running.poll() is None, running.text

    after(1)
    lyon, told = deployment.sites["Lyon"], deployment.coordinator.text.count("silent")
    network.set_link("Lyon", "down")
    before = lyon.text.count("connection is lost")
    eventually(lambda: lyon.text.count("connection is lost") > before)
    eventually(lambda: deployment.coordinator.text.count("silent") > told)
    network.set_link("Lyon", "up")
    after(rounds_done(out) + 1)
    deployment.sites["Pune"].crash()
    deployment.start_site("Pune")
    after(rounds_done(out) + 1)
    running.crash()
    deployment.coordinator.crash()
    deployment.start_coordinator()
    assert "going on after round" in deployment.start(out, settings).succeeds().text
    assert "again, after" in lyon.text
    assert not any(
        fedloom.log(each).fault for each in (deployment.home, *deployment.folders.values())
    )
    summary = fedloom.Run(out).summary
    assert (summary["rounds"], summary["missed"]) == (settings["rounds"], 0)
    assert not summary["secure_aggregation"]["withheld"]
    return summary


def test_without_noise_the_fingerprint_is_a_local_runs(deployment, network, tmp_path):
    ours = through_outages(deployment, network, tmp_path / "masked", MASKED)
    local = run_locally(deployment.file, tmp_path / "local", MASKED)
    assert ours["fingerprint"] == local.summary["fingerprint"]


def test_a_private_run_finishes_within_its_budget(deployment, network, tmp_path):
    settings = MASKED | {"privacy.level": "record", "privacy.epsilon": 4}
    spent = through_outages(deployment, network, tmp_path / "private", settings)["privacy"]
    assert 3.9 < spent["epsilon"] <= 4
    assert fedloom.status(deployment.folders["Pune"])["epsilon"] == pytest.approx(4, abs=0.1)
