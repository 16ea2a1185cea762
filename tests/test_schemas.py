"""Validation of store.json, run.json and the records of a store."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.runs.metadata import Run

RELEASED = Path(__file__).parent / "formats/v1"


def read_all_clips(path):
    store = Store.open(path)
    return [
        (clip.frames, clip.times.tobytes(), clip.keypoints.tobytes(), clip.boxes.tobytes())
        for split in store.entries
        for clip in store.clips(split)
    ]


@pytest.mark.parametrize(
    ("name", "open_directory", "get_object"),
    [
        ("run/run.json", Run.open, lambda content: content),
        ("run/run.json", Run.open, lambda content: content["signers"]),
        ("run/run.json", Run.open, lambda content: content["view"]),
        ("data/store.json", Store.open, lambda content: content),
        ("data/store.json", Store.open, lambda content: content["entries"]["test"][0]),
    ],
)
def test_missing_or_mistyped_field_names_file(tmp_path, name, open_directory, get_object):
    text = (RELEASED / name).read_text()
    path = tmp_path / Path(name).name
    for key in get_object(json.loads(text)):
        missing = json.loads(text)
        del get_object(missing)[key]
        mistyped = json.loads(text)
        get_object(mistyped)[key] = [[1]]
        for content in (missing, mistyped):
            path.write_text(json.dumps(content))
            with pytest.raises(UserError, match=f"{path.name}: is damaged"):
                open_directory(tmp_path)


def test_run_round_trip_keeps_released_keys(tmp_path):
    expected = json.loads((RELEASED / "run/run.json").read_text())
    Run(**vars(Run.open(RELEASED / "run")) | {"path": tmp_path}).write()
    actual = json.loads((tmp_path / "run.json").read_text())
    del expected["versions"]
    assert actual["config"].items() >= expected.pop("config").items()
    assert {key: actual[key] for key in expected} == expected


@pytest.mark.parametrize(
    "modify_entries",
    [
        lambda entries: entries["train"].reverse(),
        lambda entries: entries["train"].pop(),
        lambda entries: entries.pop("val"),
        lambda entries: entries["test"][0].update(signer="other"),
        lambda entries: entries["test"][0].update(split="train"),
        lambda entries: entries["test"][0]["labels"].update(gloss=["other"]),
    ],
)
def test_index_inconsistent_with_records_is_rejected(tmp_path, modify_entries):
    path = shutil.copytree(RELEASED / "data", tmp_path / "data")
    content = json.loads((path / "store.json").read_text())
    modify_entries(content["entries"])
    (path / "store.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"store\.json"):
        read_all_clips(path)


@pytest.mark.parametrize(
    "name", ["sldisent-test.array_record-00000", "features.json", "dataset_info.json"]
)
def test_bit_flip_never_changes_clips_silently(tmp_path, name):
    expected = read_all_clips(RELEASED / "data")
    original = (RELEASED / "data" / name).read_bytes()
    offsets = np.flatnonzero(np.frombuffer(original, np.uint8) > ord(" "))
    error_count = 0
    for offset in np.random.default_rng(0).choice(offsets, 12, replace=False):
        path = shutil.copytree(RELEASED / "data", tmp_path / str(offset))
        corrupted = bytearray(original)
        corrupted[offset] ^= 1
        (path / name).write_bytes(corrupted)
        try:
            assert read_all_clips(path) == expected
        except UserError:
            error_count += 1
    assert error_count
