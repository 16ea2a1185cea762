import csv
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import snapshot, stand_in_video

import sldisent
from sldisent import Prediction, UserError
from sldisent.cli.main import main


def test_save_csv_escapes_formulas(tmp_path):
    labels = ["=1+1", " @SUM(A1)", "a;=2", "ağrı"]
    heads = {"gloss": Prediction(labels, np.array([0.4, 0.3, 0.2, 0.1]))}
    results = [(Path("-v.mp4"), heads), (Path("w.mp4"), UserError("+w: broken"))]
    sldisent.save_csv(results, tmp_path / "out.csv")
    text = (tmp_path / "out.csv").read_text(encoding="utf-8")
    assert text.startswith("\ufeff")
    rows = list(csv.reader(text.splitlines()))[1:]
    assert [row[3] for row in rows[:4]] == ["'=1+1", "' @SUM(A1)", "a;=2", "ağrı"]
    assert (rows[0][0], rows[0][4], rows[4][5]) == ("'-v.mp4", "0.4", "'+w: broken")
    with pytest.raises(UserError, match="already exists"):
        sldisent.save_csv(results, tmp_path / "out.csv")


def test_save_elan_writes_tier_per_head_and_preserves_existing_file(tmp_path):
    video = tmp_path / "手話 1.mp4"
    stand_in_video(video, frames=10)
    video.with_suffix(".eaf").write_text("the user's annotations")
    original_files = snapshot(tmp_path)
    heads = {
        "gloss": Prediction(["a", "<b>\x01"], np.array([0.1, 0.9])),
        "movement": Prediction(["x", "y", "z"], np.array([0.6, 0.2, 0.7]), multi_label=True),
    }
    path = sldisent.save_elan(video, heads, tmp_path)
    assert original_files.items() < snapshot(tmp_path).items()
    tiers = ElementTree.parse(path).findall("TIER")
    assert {tier.get("TIER_ID"): tier.findtext(".//ANNOTATION_VALUE") for tier in tiers} == {
        "gloss": "<b>\ufffd",
        "movement": "z|x",
        "status": "accepted",
    }
    (entry,) = sldisent.survey(path, signer_dependent=True).entries
    assert (entry.video, entry.start, entry.end) == (video.name, 0, 0.4)


def test_predict_writes_csv_and_elan_for_directory(run, manifest, tmp_path):
    arguments = ["predict", run, manifest.parent / "videos", "--keypoints", manifest.parent]
    arguments += ["--csv", tmp_path / "signs.csv", "--elan", tmp_path / "elan", "--top-k", 2]
    assert main([str(argument) for argument in arguments]) == 0
    assert len((tmp_path / "signs.csv").read_text().splitlines()) == 1 + 30 * 2 * 2
    assert len(list(tmp_path.glob("elan/*.eaf"))) == 30
