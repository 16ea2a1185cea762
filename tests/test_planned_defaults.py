"""Settings that are decided from the data when a run is planned."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

import sldisent
from sldisent.corpus.synthetic.motion import mirror_points
from sldisent.data.store import Store, write_store
from sldisent.errors import UserError
from sldisent.keypoints.files import read_keypoints
from sldisent.runs.metadata import Run
from sldisent.training.plan import plan_run
from sldisent.training.side_dependence import find_side_dependent_labels


def write_planned_run(overrides, store, directory):
    run, _ = plan_run("skeleton", overrides, store, directory)
    run.write()
    return run


def copy_with_second_label(store, head, directory):
    clips = [
        pair
        for split in store.entries
        for pair in zip(store.split(split), store.clips(split), strict=True)
    ]
    entry, clip = clips[0]
    clips[0] = replace(entry, labels=entry.labels | {head: [*entry.labels[head], "second"]}), clip
    directory.mkdir()
    write_store(directory, store.view, clips, [], splits_given=True)
    return Store.open(directory)


def test_head_is_multi_label_only_with_multi_label_clip(store, tmp_path):
    overrides = {"model.heads": "movement,handshape", "augment.mirror": 0}
    overrides["data.mirror_left_handed"] = False
    assert plan_run("skeleton", overrides, store, tmp_path)[0].config.model.multi_label == ()
    store = copy_with_second_label(store, "handshape", tmp_path / "data")
    run, _ = plan_run("skeleton", overrides, store, tmp_path)
    assert run.config.model.multi_label == ("handshape",)
    with pytest.raises(UserError, match="several 'handshape' labels"):
        plan_run("skeleton", overrides | {"model.multi_label": ""}, store, tmp_path)


def test_resumed_run_keeps_stored_multi_label_heads(store, tmp_path):
    overrides = {"model.heads": "movement"}
    released = {"model.multi_label": "movement", "train.calibrate": False}
    write_planned_run(overrides | released, store, tmp_path)
    resumed = write_planned_run(overrides, store, tmp_path)
    assert resumed.config.model.multi_label == ("movement",)
    assert resumed.config.train.calibrate


def test_absent_settings_take_released_defaults(store, tmp_path):
    write_planned_run({}, store, tmp_path)
    content = json.loads((tmp_path / "run.json").read_text())
    del content["config"]["train.calibrate"], content["config"]["model.multi_label"]
    (tmp_path / "run.json").write_text(json.dumps(content))
    config = Run.open(tmp_path).config
    assert not config.train.calibrate
    assert config.model.multi_label == ("movement",)


@pytest.mark.parametrize("is_left_handed", [False, True])
@pytest.mark.parametrize("ordinary_label_count", [0, 10])
def test_mirror_image_labels_are_side_dependent(is_left_handed, ordinary_label_count):
    usual_side = "left" if is_left_handed else "right"
    sides = {"LEFT": "left", "RIGHT": "right"}
    sides |= {f"sign{index}": usual_side for index in range(ordinary_label_count)}
    clips = [(label, signer) for label in sides for signer in "abcd"]
    actual = find_side_dependent_labels(
        [[label] for label, _ in clips],
        [signer for _, signer in clips],
        lambda index: sides[clips[index][0]],
    )
    unusual_label = "RIGHT" if is_left_handed else "LEFT"
    assert actual == ([unusual_label] if ordinary_label_count else ["LEFT", "RIGHT"])


def test_label_of_left_handed_signers_is_not_side_dependent():
    clips = [(f"sign{index}", signer) for index in range(6) for signer in "abcdWXYZ"]
    clips += [("regional", signer) for signer in "WXYZ" * 3 + "a"]
    actual = find_side_dependent_labels(
        [[label] for label, _ in clips],
        [signer for _, signer in clips],
        lambda index: "left" if clips[index][1].isupper() else "right",
    )
    assert actual == []


def test_side_dependent_labels_disable_mirroring(manifest, store, tmp_path):
    with manifest.open() as file:
        rows = list(csv.DictReader(file))[:18]
    lines = ["video,keypoints,signer,split,gloss"]
    for index, row in enumerate(rows):
        keypoints = read_keypoints(manifest.parent / row["keypoints"])
        if index % 3 == 0:
            neck = keypoints[:, 5:7, :2].mean(axis=(0, 1))
            keypoints[..., :2] = mirror_points(keypoints[..., :2] - neck) + neck
            keypoints[..., 2] = mirror_points(keypoints[..., 1:])[..., 1]
        np.save(tmp_path / f"{index}.npy", keypoints)
        split = "val" if index >= 15 else "train"
        video = manifest.parent / row["video"]
        lines.append(f"{video},{index}.npy,{row['signer']},{split},sign{index % 3}")
    (tmp_path / "manifest.csv").write_text("\n".join(lines))
    sided_store = sldisent.prepare(tmp_path / "manifest.csv", tmp_path / "data", size=32)
    (tmp_path / "run").mkdir()

    for _ in ("start", "resume"):
        write_planned_run({}, sided_store, tmp_path / "run")
        run = Run.open(tmp_path / "run")
        assert "sign0" in run.side_dependent_labels["gloss"]
        assert not run.config.data.mirror_left_handed
        assert run.config.augment.mirror == 0

    explicit, _ = plan_run("skeleton", {"augment.mirror": 0.5}, sided_store, tmp_path / "explicit")
    assert explicit.config.augment.mirror == 0.5
    assert plan_run("skeleton", {}, store, tmp_path / "plain")[0].config.data.mirror_left_handed
