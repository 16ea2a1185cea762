import importlib
import json
import shutil
import subprocess
import sys
from functools import partial

import pytest
from conftest import TINY

import sldisent
from sldisent.cli.main import main
from sldisent.cli.text import escape_control_characters


def test_demo_writes_report_for_two_runs(tmp_path, monkeypatch, capsys):
    module = importlib.import_module("sldisent.experiments.demo")
    overrides = TINY | {"train.steps": 2}
    monkeypatch.setattr(module, "_TAKE_COUNTS", {"train": (1, 1), "val": (1,), "test": (1,)})
    monkeypatch.setattr(module, "train", partial(sldisent.train, overrides=overrides))
    assert main(["demo", "--workdir", str(tmp_path)]) == 0
    assert "signer-independent" in capsys.readouterr().out
    page = (tmp_path / "report.html").read_text()
    assert "<th>baseline</th><th>run</th>" in page
    assert "side by side</h3>" in page


@pytest.mark.slow
def test_demo_recognises_unseen_synthetic_signers(command, tmp_path):
    output, _ = command("demo", "--workdir", tmp_path, optimised=True).communicate()
    assert "signer-independent" in output
    assert "true gloss" in output
    scores = json.loads(command("evaluate", tmp_path / "run", "--json").communicate()[0])
    assert scores["heads"]["gloss"]["majority_top1"] == 1 / 8
    baseline = sldisent.evaluate(tmp_path / "baseline").scores
    assert scores["heads"]["gloss"]["top1"] > baseline["heads"]["gloss"]["top1"] > 0.25


def test_single_device_scores_match_four_devices(command, run, tmp_path):
    output, _ = command(
        "evaluate", run, "--json", "--per-clip", tmp_path / "clips.jsonl"
    ).communicate()
    evaluation = sldisent.evaluate(run)
    assert json.loads(output) == evaluation.scores
    for line, heads in zip(
        (tmp_path / "clips.jsonl").read_text().splitlines(), evaluation.predictions, strict=True
    ):
        actual = {item["label"]: item["probability"] for item in json.loads(line)["heads"]["gloss"]}
        assert actual == pytest.approx(dict(heads["gloss"].top(None)), abs=1e-5)


def test_predict_continues_after_unreadable_video(run, manifest, tmp_path, capfd):
    videos = shutil.copytree(manifest.parent / "videos", tmp_path / "videos")
    paths = sorted(videos.iterdir())
    paths[1].write_text("not a video")

    status = main(
        [
            "predict",
            str(run),
            str(videos),
            "--keypoints",
            str(manifest.parent / "keypoints"),
            "--json",
            "--top-k",
            "2",
        ]
    )

    output, errors = capfd.readouterr()
    lines = [json.loads(line) for line in output.splitlines()]
    assert status == 1
    assert [line["video"] for line in lines] == [str(path) for path in paths]
    assert [i for i, line in enumerate(lines) if "error" in line] == [1]
    assert errors == f"sldisent: error: {paths[1]}: cannot be read as a video\n"
    expected = sldisent.load(run).predict(
        paths[2], manifest.parent / f"keypoints/{paths[2].stem}.npz"
    )
    assert [(item["label"], item["probability"]) for item in lines[2]["heads"]["gloss"]] == [
        (label, pytest.approx(probability, abs=1e-5))
        for label, probability in expected["gloss"].top(2)
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("prepare nothing.csv --out data", "nothing.csv: no such table"),
        ("train --config shallow --data nothing --workdir run", "is not prepared data"),
        (
            "train --config shallow --data {data} --workdir run --config.train.stepz 3",
            "no key 'train.stepz'",
        ),
        ("evaluate .", "it has no run.json"),
        ("predict nothing a.mp4", "no such directory"),
    ],
)
def test_user_error_prints_single_line_and_creates_no_files(
    arguments, message, store, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    assert main([argument.format(data=store.path) for argument in arguments.split()]) == 1
    output, errors = capsys.readouterr()
    assert not output
    assert message in errors
    assert errors.count("\n") == 1
    assert not any(tmp_path.iterdir())


def test_help_does_not_import_numerical_libraries():
    script = (
        "import sys, sldisent.cli.main; print(sorted({'jax', 'numpy', 'cv2'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_output_escapes_control_characters():
    assert escape_control_characters("ağrı\x1b[2J\n本") == "ağrı\\x1b[2J\\n本"


def test_list_settings_prints_overridden_config_without_data(capsys):
    assert main(["train", "--config", "skeleton", "--list-settings", "--config.seed=3"]) == 0
    actual = capsys.readouterr().out.splitlines()
    assert {"seed=3", "model.backbone=skeleton", "model.heads=gloss"} <= set(actual)
