import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file
from test_anatomy import SWAPPED_BODY, SWAPPED_HANDS, append_boundary_artefact, generate_keypoints

import sldisent
from sldisent.cli.main import main
from sldisent.keypoints.files import read_keypoints

STANDALONE_SCRIPT = """
import sys
sys.modules["sldisent"] = sys.modules["flax"] = None
import jax, numpy as np
program = jax.export.deserialize(bytearray(open("model.jax", "rb").read()))
assert program.platforms == ("cpu", "cuda", "tpu")
inputs = list(np.load("inputs.npz").values())
assert program.call(*(x[:1] for x in inputs))["gloss"].shape == (1, 3)
np.savez("outputs.npz", **program.call(*inputs))
"""


@pytest.mark.parametrize("fixture_name", ["run", pytest.param("vknet_run", marks=pytest.mark.slow)])
def test_exported_program_matches_predict_without_sldisent(
    request, fixture_name, manifest, tmp_path
):
    run_directory = request.getfixturevalue(fixture_name)
    assert main(["export", str(run_directory), "--out", str(tmp_path / "model.jax")]) == 0
    recognizer = sldisent.load(run_directory)
    clips = [
        (video, manifest.parent / f"keypoints/{video.stem}.npz")
        for video in sorted(manifest.parent.glob("videos/*"))[:3]
    ]
    inputs = jax.tree.map(lambda *x: np.stack(x), *(recognizer.inputs(*clip)[0] for clip in clips))
    np.savez(tmp_path / "inputs.npz", *jax.tree.leaves(inputs))
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)

    metadata = json.loads((tmp_path / "model.json").read_text())
    outputs = np.load(tmp_path / "outputs.npz")
    for index, clip in enumerate(clips):
        for head, prediction in recognizer.predict(*clip).items():
            assert metadata["vocabularies"][head] == prediction.labels
            np.testing.assert_allclose(outputs[head][index], prediction.probabilities, atol=1e-4)
    assert "synthetic0" not in json.dumps(metadata)
    weights = load_file(tmp_path / "model.safetensors")
    assert sorted(x.sum() for x in weights.values()) == sorted(
        np.asarray(x).sum() for x in jax.tree.leaves(recognizer.variables)
    )
    with pytest.raises(sldisent.UserError, match="already exists"):
        sldisent.export(run_directory, tmp_path / "model.bin")


MANUAL_EXAMPLES = re.findall(
    r"```python\n(.*?)```",
    (Path(__file__).parents[1] / "docs/export.md").read_text(encoding="utf-8"),
    re.DOTALL,
)
PADDED_FRAME_COUNT = 200  # As in the manual, so that the program compiles once.


@pytest.fixture(scope="module")
def export_directory(skeleton_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    sldisent.export(skeleton_run, directory / "model.jax")
    return directory


@pytest.fixture(scope="module")
def call_program(export_directory):
    program = jax.export.deserialize(bytearray((export_directory / "model.jax").read_bytes()))

    def call_padded(keypoints, times):
        padding = PADDED_FRAME_COUNT - len(times)
        return program.call(
            np.pad(keypoints, ((0, padding), (0, 0), (0, 0)), constant_values=7),
            np.pad(times, (0, padding), constant_values=np.nan),
        )

    return call_padded


def test_keypoint_program_matches_predict(skeleton_run, call_program):
    sign = generate_keypoints(1)
    rng = np.random.default_rng(0)
    clips = [
        *((sign[:39], fps) for fps in (3, 12.5, 25, 29.97, 50)),
        (sign[20:21], 25),
        (sign[20:22], 25),
        (sign[:, SWAPPED_BODY][:, SWAPPED_HANDS] * np.float32([-1, 1, 1]), 25),
        (sign[:, SWAPPED_BODY], 25),
        (np.where(rng.random((40, 1, 1)) < 0.4, sign[:, SWAPPED_HANDS], sign), 25),
        (np.where(rng.random((40, 133, 1)) < 0.3, np.nan, sign), 30),
        (append_boundary_artefact(sign, 0, (0, 0.3), 25), 25),
        (append_boundary_artefact(sign, 1, (0, 0.3), 0, growth=2.5)[::-1], 25),
    ]
    recognizer = sldisent.load(skeleton_run)
    for keypoints, fps in clips:
        actual = call_program(keypoints, np.arange(len(keypoints)) / fps)
        for head, expected in recognizer.predict(keypoints, fps=fps).items():
            np.testing.assert_allclose(
                actual[head], expected.probabilities, rtol=1e-2, atol=1e-7, equal_nan=False
            )


def test_keypoint_program_returns_nan_for_invalid_clip(call_program):
    keypoints = generate_keypoints()
    times = np.arange(40) / 25
    for arguments in ((0 * keypoints, times), (keypoints, -times), (keypoints, 1000 * times)):
        assert np.isnan(call_program(*arguments)["gloss"]).all()


def test_keypoint_export_metadata_has_format_version_2(export_directory):
    actual = json.loads((export_directory / "model.json").read_text())
    assert actual["format_version"] == 2
    assert actual["inputs"] == [
        {"name": "keypoints", "shape": ["frames", 133, 3], "dtype": "float32"},
        {"name": "times", "shape": ["frames"], "dtype": "float32"},
    ]


def test_manual_examples_match_predict(
    skeleton_run, export_directory, store, manifest, monkeypatch
):
    monkeypatch.chdir(export_directory)
    entry = store.split("test")[0]
    Path("run").symlink_to(skeleton_run)
    shutil.copy(manifest.parent / entry.video, "clip.mp4")
    keypoints = read_keypoints(manifest.parent / entry.keypoints)
    # Rest frames give the clip the length that is already compiled.
    padding = ((0, PADDED_FRAME_COUNT - len(keypoints)), (0, 0), (0, 0))
    long_keypoints = np.pad(keypoints, padding, mode="edge")
    recognizer = sldisent.load(skeleton_run)
    sldisent.export("run", "network.jax", preprocessed=True)
    clips = [(long_keypoints,), (long_keypoints,), ("clip.mp4", keypoints)]
    namespace = {}
    for example, clip in zip(MANUAL_EXAMPLES, clips, strict=True):
        np.savez("clip.npz", keypoints=clip[-1])
        exec(example, namespace)
        expected = recognizer.predict(*clip)["gloss"].probabilities
        np.testing.assert_allclose(namespace.pop("probabilities"), expected, atol=1e-4)
