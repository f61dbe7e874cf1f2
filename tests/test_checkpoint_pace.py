from contextlib import closing
from types import SimpleNamespace

import pytest

from fedloom.engine.world import Pace
from fedloom.experiment import checkpoints
from fedloom.experiment.folder import RunFolder
from fedloom.experiment.observer import Observer


@pytest.mark.parametrize(("cost", "gap"), [(0.01, 5), (0.4, 20), (30, 60)])
def test_a_slow_checkpoint_puts_the_next_off_for_at_most_a_minute(tmp_path, monkeypatch, cost, gap):
    clock, saves = SimpleNamespace(now=0.0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(checkpoints, "time", clock)

    def save(value):
        saves.append(value)
        clock.now += cost

    with closing(checkpoints.Checkpoints(RunFolder(tmp_path), 1, {}, Pace(), Observer())) as kept:
        monkeypatch.setattr(kept.store, "save", save)
        kept.save()
        for wait, count in (gap - 0.1, 1), (0.2, 2):
            clock.now += wait
            kept.save_if_due()
            assert len(saves) == count
