"""WISDM 2019: a watch's accelerometer and gyroscope, in windows of ten seconds.

Each subject has a file for each sensor, with lines of ``subject,activity,nanoseconds,x,y,z;``.
"""

import io
import re
import zipfile
from pathlib import Path

import numpy as np

from fedloom.data.catalogue.archives import check_unpacked
from fedloom.data.catalogue.converted import converted
from fedloom.data.catalogue.fetch import fetch
from fedloom.data.catalogue.published import Published
from fedloom.data.dataset import Array

_OUTER = "wisdm+smartphone+and+smartwatch+activity+and+biometrics+dataset.zip"
_INNER = "wisdm-dataset.zip"
FILES = {
    "wisdm": [
        Published(
            _INNER,
            (
                f"https://archive.ics.uci.edu/static/public/507/{_OUTER}",
                f"https://archive.ics.uci.edu/ml/machine-learning-databases/00507/{_INNER}",
            ),
            checksums=(),
            other_names=(_OUTER,),
        )
    ]
}
_ACTIVITIES = {
    "A": "walking", "B": "jogging", "C": "stairs", "D": "sitting", "E": "standing", "F": "typing",
    "G": "teeth", "H": "soup", "I": "chips", "J": "pasta", "K": "drinking", "L": "sandwich",
    "M": "kicking", "O": "catch", "P": "dribbling", "Q": "writing", "R": "clapping", "S": "folding",
}  # fmt: skip
_MEMBER = re.compile(r"(?:^|/)data_(\d{1,9})_(accel|gyro)_watch\.txt$")
_READING = np.dtype([("subject", "i8"), ("activity", "U2"), ("time", "i8"), ("axes", "f4", 3)])
_WINDOW = 200
_STEP_NS = 50_000_000
_GAP_NS = 1_000_000_000


def read_wisdm(dataset: str) -> dict[str, Array]:
    [path] = fetch(dataset, FILES[dataset])
    return converted(dataset, path, _convert)


def _convert(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as outer:
        if _INNER not in outer.namelist():
            return _subjects(outer)
        check_unpacked(outer.getinfo(_INNER).file_size)
        with zipfile.ZipFile(io.BytesIO(_content(outer, outer.getinfo(_INNER)))) as inner:
            return _subjects(inner)


def _content(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        # Without a size, all is inflated before it is compared with what the archive declares.
        return file.read(member.file_size + 1)


def _subjects(archive: zipfile.ZipFile) -> dict[str, Array]:
    members = {
        (int(match[1]), match[2]): member
        for member in archive.infolist()
        if (match := _MEMBER.search(member.filename))
    }
    check_unpacked(sum(member.file_size for member in members.values()))
    windows: list[Array] = []
    labels, groups = [], []
    for subject in sorted({subject for subject, _ in members}):
        if lacking := [name for name in ("accel", "gyro") if (subject, name) not in members]:
            raise ValueError(f"it has no data_{subject}_{lacking[0]}_watch.txt")
        sensors = [_readings(archive, members[subject, name]) for name in ("accel", "gyro")]
        for label, code in enumerate(_ACTIVITIES):
            found = _windows(*(each[each["activity"] == code] for each in sensors))
            windows += found
            labels += [label] * len(found)
            groups += [subject] * len(found)
            check_unpacked(len(windows) * _WINDOW * 6 * 4)
    if not windows:
        raise ValueError("it has no recordings of a watch")
    return {
        "train_features": np.stack(windows),
        "train_labels": np.array(labels),
        "train_groups": np.array(groups),
        "class_names": np.array(list(_ACTIVITIES.values())),
    }


def _readings(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    """In order of time."""
    try:
        lines = _content(archive, member).decode().replace(";", "").split()
        if not lines:
            raise ValueError("it is empty")
        readings = np.loadtxt(lines, _READING, delimiter=",", comments=None, ndmin=1)
        known = np.isin(readings["activity"], list(_ACTIVITIES))
        if len(bad := np.flatnonzero(~known | ~np.isfinite(readings["axes"]).all(axis=1))):
            raise ValueError(f"row {bad[0]} is not a reading of a known activity")
    except ValueError as error:
        raise ValueError(f"{member.filename}: {str(error).rstrip('.')}") from None
    return readings[np.argsort(readings["time"], kind="stable")]


def _windows(accel: Array, gyro: Array) -> list[Array]:
    """Both sensors on one clock of 20 Hz, since their rows and rates need not agree."""
    if not len(accel) or not len(gyro):
        return []
    windows = []
    for run in np.split(accel, np.flatnonzero(np.diff(accel["time"]) > _GAP_NS) + 1):
        start, end = max(run["time"][0], gyro["time"][0]), min(run["time"][-1], gyro["time"][-1])
        count = max(0, (int(end) - int(start)) // _STEP_NS + 1) // _WINDOW
        for clock in start + _STEP_NS * np.arange(count * _WINDOW).reshape(count, _WINDOW):
            near = [_around(readings, clock) for readings in (run, gyro)]
            if np.diff(near[1]["time"]).max() <= _GAP_NS:
                channels = [
                    np.interp(clock - start, each["time"] - start, axis)
                    for each in near
                    for axis in each["axes"].T
                ]
                windows.append(np.stack(channels, axis=1).astype(np.float32))
    return windows


def _around(readings: Array, clock: Array) -> Array:
    """From the last reading at or before the clock's start to the first at or after its end."""
    first = np.searchsorted(readings["time"], clock[0], "right") - 1
    return readings[first : np.searchsorted(readings["time"], clock[-1]) + 1]
