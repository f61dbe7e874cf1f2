"""Devices and workers on machines unlike this one. The GPU is a mock, and spawning is forced."""

import os
import pickle
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch
from support import SMALL, SMALL_FILE, Notes, run_small, small

from fedloom import Run
from fedloom.data.dataset import Split
from fedloom.data.samples import Samples
from fedloom.data.schema import Schema
from fedloom.errors import InputError
from fedloom.methods.fedavg import FedAvg
from fedloom.runtimes import children, devices, local
from fedloom.runtimes.packing import for_a_cluster, for_this_machine
from fedloom.training import resident

SCRIPT = f"""
import fedloom
from fedloom.methods.fedavg import FedAvg
from fedloom.report import page
from fedloom.runtimes import children

class Halved(FedAvg):
    def descend(self, state, change):
        return change / 2

print("started")
page._save = lambda *_: dict(png="", width=1)
# A forked worker finds this when the caller's autograd has started threads for a GPU.
children.can_differentiate = lambda: False
for workers in 1, 2:
    run = fedloom.run({SMALL}, f"run{{workers}}", method=Halved(), workers=workers)
    print(run.summary["fingerprint"])
"""


@pytest.fixture
def old_gpu(monkeypatch):
    def fail():
        raise RuntimeError("CUDA error: no kernel image is available\nAdvice on debugging.")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "_try_gpu", fail)


def test_auto_passes_over_a_gpu_that_the_build_does_not_support(old_gpu):
    world = small().world
    assert world.device.type == "cpu"
    assert "The CPU is used" in world.notes[-1] and "no kernel image" in world.notes[-1]
    with pytest.raises(InputError, match=r"cannot run on this GPU.*--device cpu"):
        devices.choose_device("cuda")


def test_a_working_gpu_is_taken_unless_the_cpu_is_asked_for(old_gpu, monkeypatch):
    monkeypatch.setattr(devices, "_try_gpu", lambda: None)
    chosen = [devices.choose_device(name).type for name in ("auto", "cuda", "cpu")]
    assert chosen == ["cuda", "cuda", "cpu"]


def test_deterministic_algorithms_are_asked_for_on_a_gpu_and_only_meanwhile(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    # The public function also imports PyTorch's compiler, which takes seconds.
    setter = torch._C._set_deterministic_algorithms
    monkeypatch.setattr(torch, "use_deterministic_algorithms", setter)
    with devices.repeatable(torch.device("cuda")):
        assert torch.are_deterministic_algorithms_enabled() and torch.backends.cudnn.deterministic
        assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
    assert not torch.are_deterministic_algorithms_enabled()


def test_each_further_gpu_of_the_same_kind_gets_a_worker_that_sees_only_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, 7,2,5")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_name", ["A100", "A100", "T4", "A100"].__getitem__)
    monkeypatch.setattr(children, "may_fork", lambda: False)
    started = []
    monkeypatch.setattr(children.Children, "spawn", lambda _, serve: started.append(serve.args))
    world = replace(small().world, device=torch.device("cuda"))
    for workers in 8, 2, 1:
        local.LocalRuntime(world).grow(workers, print)
    assert started == [("7",), ("5",), ("7",)]


@pytest.mark.parametrize("free", [1 << 30, 1 << 20])
def test_samples_that_fit_on_a_gpu_are_gathered_and_scaled_there(monkeypatch, free):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 1 << 30))
    images = np.random.default_rng(0).integers(256, size=(6000, 3, 8, 8), dtype=np.uint8)
    schema = Schema(shape=(3, 8, 8), mean=(100, 110, 120), std=(50, 60, 70))
    samples = Samples.of(Split(images, np.zeros(6000, np.int64)), schema)
    batches = [samples[5:9], samples[np.array([900, 3, 3, 5999])]]
    gathered = resident._gathered(torch.device("cpu"), batches)
    if free > 4 * images.nbytes:
        assert gathered.equal(torch.stack([each.x for each in batches]))
    else:
        assert gathered is None
    del images, samples, batches
    assert not resident._copies


def test_apples_gpu_is_taken_only_when_asked_for_and_trains_plainly(monkeypatch):
    with pytest.raises(InputError, match="no Apple GPU"):
        devices.choose_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert [devices.choose_device(name).type for name in ("auto", "mps")] == ["cpu", "mps"]
    world = replace(small().world, device=torch.device("mps"))
    assert "float64" in world.trainer._vectorised


def test_only_linux_forks_and_only_before_cuda_has_started(monkeypatch):
    for system, cuda in ("linux", False), ("linux", True), ("darwin", False), ("win32", False):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", system)
            patch.setattr(torch.cuda, "is_initialized", lambda cuda=cuda: cuda)
            forks = children.may_fork()
        assert forks == (system == "linux" and not cuda)


@pytest.mark.slow
def test_spawned_workers_run_an_unguarded_scripts_class_to_the_same_fingerprint(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0 and "on 2 workers" in done.stderr, done.stderr
    started, alone, spawned = done.stdout.split()
    assert started == "started" and alone == spawned


@pytest.mark.slow
def test_spawned_and_forked_workers_agree_on_a_users_file_with_no_kernels_as_on_arm(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "benchmarks/peers/nets.py", tmp_path)
    (tmp_path / "e.toml").write_text(SMALL_FILE.replace('"mlp"\nhidden = [16]', '"nets.py:OwnNet"'))
    found = []
    for way in "fork", "spawn":
        start = f"import multiprocessing; multiprocessing.set_start_method('{way}'); "
        start += "from fedloom.cli import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", start, "run", "e.toml", "--out", way, "--workers", "2"],
            cwd=tmp_path,
            env=os.environ | {"ATEN_CPU_CAPABILITY": "default"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0 and "on 2 workers" in done.stderr, done.stderr
        found.append(Run(tmp_path / way).summary)
    assert found[0]["fingerprint"] == found[1]["fingerprint"]
    assert found[1]["plan"]["backend"] == "vectorised"


def test_a_program_that_asks_for_spawning_is_not_forked(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none: "spawn")
    assert not children.may_fork()


def test_a_run_that_cannot_be_sent_has_one_worker_and_says_so(tmp_path, monkeypatch):
    lock, notes = threading.Lock(), Notes()

    class Locked(FedAvg):
        def descend(self, state, change):
            with lock:
                return change

    monkeypatch.setattr(children, "may_fork", lambda: False)
    run = run_small(tmp_path / "locked", observer=notes, workers=2, method=Locked())
    assert "One worker is used" in notes.text and "lock" in notes.text
    assert run.summary["fingerprint"] == run_small(tmp_path / "plain").summary["fingerprint"]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2)])
@pytest.mark.parametrize("selected", [False, True])
def test_mapped_data_is_not_copied_into_each_worker(tmp_path, axes, selected):
    values = np.random.default_rng(0).random((4000, 8, 8, 3), np.float32)
    np.save(tmp_path / "x.npy", values)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[7:].transpose(axes)
    world = small().world
    train = replace(world.dataset.train, inputs=mapped)
    train = train[np.arange(100)] if selected else train
    world = replace(world, dataset=replace(world.dataset, train=train))
    for_ray, buffers = for_a_cluster(world, cloudpickle)
    for data, apart in (for_ray, buffers), (for_this_machine(world, cloudpickle, tmp_path), ()):
        assert len(data) < values.nbytes / 10
        inputs = pickle.loads(data, buffers=apart).dataset.train.inputs
        assert np.array_equal(inputs[:100], values[7:107].transpose(axes))
        assert np.shares_memory(inputs._array if selected else inputs, mapped) == bool(apart)


def test_a_users_cached_property_reaches_the_workers(tmp_path):
    world = small({"task.kind": f"{Path(__file__).parents[1]}/examples/ordinal.py:Ordinal"}).world
    task = pickle.loads(for_this_machine(world, cloudpickle, tmp_path)).dataset.task
    vars(task).pop("metrics", None)
    assert list(task.metrics) == ["grade_error", "within_one"]
