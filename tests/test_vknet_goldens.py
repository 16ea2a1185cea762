"""Converted synthetic weights against the outputs of VKNet's PyTorch release."""

import jax
import numpy as np
import pytest
import safetensors.numpy
import synthetic
from conftest import VKNET, release_weights
from ml_collections import ConfigDict

import sldisent
from sldisent.io.video import VideoArray
from sldisent.modalities.window import (
    VKNET_POINTS,
    ExactClip,
    build_evaluation_windows,
    compute_window_indices,
)
from sldisent.models.backbones.vknet import get_classifier_streams
from sldisent.ops.heatmaps import compute_gaussian_profiles
from sldisent.ops.kernels import compile_with_onednn

GOLDEN = np.load(VKNET / "golden_seed0.npz")
VIDEO = synthetic.make_video(0)
KEYPOINTS = synthetic.make_keypoints(0)


def convert_small_model(model, directory):
    safetensors.numpy.save_file(release_weights(model), directory / "weights.safetensors")
    sldisent.convert(directory / "weights.safetensors", directory / "run", frames=32, size=96)
    (directory / "weights.safetensors").unlink()
    return sldisent.load(directory / "run")


def compute_outputs(recognizer):
    batch = jax.tree.map(lambda x: x[None], recognizer.inputs(VIDEO, KEYPOINTS)[0])
    variables = jax.device_get(recognizer.variables)
    return jax.tree.map(
        lambda x: x[0],
        compile_with_onednn(jax.jit(recognizer.run.build_network().apply))(variables, batch),
    )


def test_four_stream_outputs_match_release(tmp_path):
    outputs = compute_outputs(convert_small_model("wlasl2000", tmp_path))
    np.testing.assert_allclose(outputs.temporal, GOLDEN["small/feature/fuse"], atol=5e-3)
    for name, logits in zip(get_classifier_streams("four"), outputs.members["gloss"], strict=True):
        np.testing.assert_allclose(logits, GOLDEN[f"small/logits/{name}"], atol=5e-3)
    np.testing.assert_allclose(
        outputs.logits["gloss"], GOLDEN["small/logits/ensemble_last"], atol=5e-3
    )


@pytest.mark.slow
def test_full_size_probabilities_match_release(tmp_path):
    safetensors.numpy.save_file(release_weights("wlasl2000"), tmp_path / "best.safetensors")
    sldisent.convert(tmp_path / "best.safetensors", tmp_path / "run")
    probabilities = sldisent.load(tmp_path / "run").predict(VIDEO, KEYPOINTS)["gloss"].probabilities
    max_error = np.abs(np.log(3 * probabilities) - GOLDEN["full/logits/ensemble_last"]).max()
    print(f"Largest difference: {max_error:.1e}")
    assert max_error < 5e-3


def test_pytorch_baseline_matches_release():
    torch = pytest.importorskip("torch")
    import torch_vknet

    model = torch_vknet.VKNet(2000).eval()
    tensors = {key: torch.from_numpy(value) for key, value in release_weights("wlasl2000").items()}
    model.load_state_dict({key: value for key, value in tensors.items() if ".word_" not in key})
    with torch.no_grad():
        logits = model(torch_vknet.preprocess_clip(VIDEO, KEYPOINTS, 32, 96))
    logits["ensemble_last"] = (3 * torch_vknet.average_fused_heads(logits)).log()
    for name, (values,) in logits.items():
        np.testing.assert_allclose(values, GOLDEN[f"small/logits/{name}"], atol=5e-3)


def test_two_stream_logits_match_release(tmp_path):
    outputs = compute_outputs(convert_small_model("two_stream", tmp_path))
    expected = [
        GOLDEN[f"small/two_stream/{name}"] for name in ("rgb", "keypoint", "fuse", "ensemble_last")
    ]
    np.testing.assert_allclose(
        [*outputs.members["gloss"], outputs.logits["gloss"]], expected, atol=5e-3
    )


@pytest.mark.parametrize("model", ["rgb", "keypoint"])
def test_single_stream_probabilities_match_release(model, tmp_path):
    prediction = convert_small_model(model, tmp_path).predict(
        VIDEO, None if model == "rgb" else KEYPOINTS
    )["gloss"]
    assert prediction.labels == [str(number) for number in range(2000)]
    np.testing.assert_allclose(
        np.log(prediction.probabilities),
        jax.nn.log_softmax(GOLDEN[f"small/single/{model}"]),
        atol=5e-3,
    )


@pytest.mark.parametrize("fps", [0, 25])
def test_window_indices_match_release(fps):
    data = ConfigDict({"frames": 64, "fps": fps})
    for row, length in enumerate(GOLDEN["frames/lengths"]):
        expected = [GOLDEN[f"frames/{view}64"][row] for view in ("start", "centre", "end")]
        np.testing.assert_array_equal(
            compute_window_indices(np.arange(length) / 25, data, 3), expected
        )
        np.testing.assert_array_equal(
            compute_window_indices(np.arange(length) / 25, data, 1), expected[1:2]
        )


def test_heatmaps_match_release():
    np.testing.assert_array_equal(VKNET_POINTS, GOLDEN["keypoint_indices"])
    x, y, _ = GOLDEN["heatmap/keypoints"].T
    for name, (top, left, height, width) in {
        "output": (0, 0, 256, 256),
        "crop_output": GOLDEN["heatmap/crop_box"],
    }.items():
        heatmaps = np.einsum(
            "ph,pw->hwp",
            compute_gaussian_profiles(y, top, height, 112),
            compute_gaussian_profiles(x, left, width, 112),
        )
        np.testing.assert_allclose(2 * heatmaps - 1, GOLDEN[f"heatmap/{name}"], atol=1e-5)


@pytest.mark.parametrize("direction", ["up", "down"])
def test_resizing_matches_release_and_scales_keypoints(direction):
    frame = GOLDEN[f"resize/{direction}_frame"]
    data = ConfigDict({"frames": 16, "fps": 0, "size": 24})
    keypoints = np.tile(np.float32([frame.shape[1] / 2, frame.shape[0] / 4, 1]), (1, 133, 1))
    (window,) = build_evaluation_windows(
        ExactClip.from_video(VideoArray(frame[None], 25), keypoints, data, 1), data, 1
    )
    np.testing.assert_allclose(
        window.frames[0, ..., ::-1] / 127.5 - 1, GOLDEN[f"resize/{direction}_output"], atol=1e-5
    )
    np.testing.assert_allclose(window.points[0, 0], [128, 64, 1], rtol=1e-6)
