"""Training VKNet, and starting one run from another."""

import shutil

import jax
import numpy as np
import pytest
from conftest import TINY, build_modality, sample_training_inputs

import sldisent
from sldisent.config.loading import load_config
from sldisent.errors import UserError
from sldisent.ops.heatmaps import compute_gaussian_profiles, convolve_heatmaps
from sldisent.runs.checkpoints import Checkpoints
from sldisent.training.plan import plan_run
from sldisent.training.start import load_initial_state
from sldisent.training.transfer import load_backbone_variables

FROZEN = {
    "data.split": "store",
    "data.min_examples": 1,
    "train.steps": 4,
    "train.checkpoint_every": 2,
}


def test_vknet_predict_matches_evaluate_and_averages_windows(vknet_run, full_store, manifest):
    evaluation, recognizer = (
        sldisent.evaluate(vknet_run, windows=3),
        sldisent.load(vknet_run, windows=3),
    )
    clip = evaluation.clips[0]
    heads = recognizer.predict(manifest.parent / clip.video, manifest.parent / clip.keypoints)

    windows = build_modality(recognizer.run.config, full_store.view).preprocess_clip(
        full_store.clips("test")[0], 3
    )
    batch = jax.tree.map(lambda *x: np.stack(x), *windows)
    logits = jax.jit(recognizer.run.build_network().apply)(
        jax.device_get(recognizer.variables), batch
    ).logits
    for head in ("gloss", "movement"):
        is_multi_label = head in recognizer.run.config.model.multi_label
        activation = jax.nn.sigmoid if is_multi_label else jax.nn.softmax
        assert np.ptp(activation(logits[head]), axis=0).max() > 1e-4
        for prediction in (heads, evaluation.predictions[0]):
            np.testing.assert_allclose(
                prediction[head].probabilities, activation(logits[head]).mean(axis=0), atol=1e-5
            )


def test_batch_statistics_match_final_weights(vknet_run, full_store):
    recognizer, clips = sldisent.load(vknet_run), full_store.clips("train")
    variables = jax.device_get(recognizer.variables)
    windows = sample_training_inputs(recognizer.run.modality, clips)
    points, crops = (
        np.stack([getattr(window, name) for window in windows]) for name in ("points", "crop")
    )
    top, left, height, width = crops.T[..., None, None, None]
    stem = convolve_heatmaps(
        compute_gaussian_profiles(points[..., 1], top, height, 32),
        compute_gaussian_profiles(points[..., 0], left, width, 32),
        variables["params"]["encoder"]["kp_h"]["layer0"]["conv_s"]["kernel"],
        2,
    ).reshape(-1, 8)
    saved = variables["batch_stats"]["encoder"]["kp_h"]["layer0"]["bn_s"]
    assert (np.abs(saved["mean"] - stem.mean(axis=0)) < 0.1 * stem.std(axis=0)).all()
    np.testing.assert_allclose(saved["var"], stem.var(axis=0), rtol=0.2)


def test_crop_transforms_frames_and_heatmaps_consistently(full_store):
    config, clip = (
        load_config(
            "vknet:small",
            {"data.size": 64, "augment.window": False, "augment.colour": 0, "augment.crop": 0.6},
        ),
        full_store.clips("train")[0],
    )
    (plain,) = build_modality(config, full_store.view).preprocess_clip(clip)
    (window,) = sample_training_inputs(build_modality(config, full_store.view), [clip])
    top, left, height, width = window.crop
    rows, columns = (
        ((start + (np.arange(64) + 0.5) / 64 * length) / 4).astype(int)
        for start, length in ((top, height), (left, width))
    )
    assert (
        np.abs(window.frames - plain.frames[:, rows][:, :, columns]).mean()
        < 0.4 * np.abs(window.frames - plain.frames).mean()
    )
    np.testing.assert_array_equal(window.points, plain.points)


def test_vknet_rejects_cues_view_and_missing_weights(store, tmp_path):
    with pytest.raises(UserError, match="prepare the corpus with --view full"):
        sldisent.train("vknet", store.path, tmp_path / "run")
    with pytest.raises(UserError, match="must name a run folder"):
        sldisent.train("components:pretrained", store.path, tmp_path / "run")


def test_child_run_inherits_backbone_settings_and_signers(run, store, tmp_path):
    settings = {"model.weights": str(run), "model.heads": "handshape", "data.split": "store"}
    plan, _ = plan_run("components", settings, store, tmp_path)
    variables = load_initial_state(plan, Checkpoints(tmp_path), 0).variables

    assert (plan.config.model.backbone, plan.config.data.size, plan.config.data.spotlight) == (
        "shallow",
        TINY["data.size"],
        0.8,
    )
    assert plan.parent_run.signers == sldisent.load(run).run.signers
    assert set(variables["params"]) == {"encoder", "lstm", "head0"}
    del variables["params"]["head0"]
    jax.tree.map(np.testing.assert_array_equal, variables, load_backbone_variables(run))
    with pytest.raises(UserError, match="lstm_size=16, which cannot be changed"):
        plan_run("components", settings | {"model.lstm_size": 32}, store, tmp_path)


def test_parent_training_clips_are_not_held_out(run, store, manifest, tmp_path):
    settings = {"model.weights": run, "data.min_examples": 1, "train.steps": 2}
    assert plan_run("components", settings, store, tmp_path / "same")[0].splits == {}
    other = sldisent.prepare(manifest, tmp_path / "data", size=48, signer_dependent=True)
    trained_on = {entry.video for entry in store.split("train")}
    assert trained_on & {entry.video for entry in other.split("test")}

    sldisent.train("components:frozen", other.path, tmp_path / "run", settings)

    assert trained_on.isdisjoint(clip.video for clip in sldisent.evaluate(tmp_path / "run").clips)
    assert set(sldisent.load(run).run.signers["val"]) <= set(
        sldisent.load(tmp_path / "run").run.get_seen_signers()["val"]
    )


def test_frozen_run_caches_features_and_resumes_without_parent(vknet_run, full_store, tmp_path):
    source, uninterrupted, interrupted = (
        shutil.copytree(vknet_run, tmp_path / "source"),
        tmp_path / "whole",
        tmp_path / "cut",
    )
    settings = FROZEN | {"model.weights": source, "train.calibrate": False}
    sldisent.train("components:frozen", full_store.path, uninterrupted, settings)
    shutil.rmtree(source)
    shutil.copytree(uninterrupted, interrupted, ignore=shutil.ignore_patterns("4", "features-val*"))
    features = (uninterrupted / "features-train.float32").read_bytes()
    (interrupted / "features-train.float32").write_bytes(features[: len(features) // 2 + 3])

    sldisent.train("components:frozen", full_store.path, interrupted, settings)

    assert (interrupted / "features-train.float32").read_bytes() == features
    jax.tree.map(
        np.testing.assert_array_equal,
        *(sldisent.load(path).variables for path in (uninterrupted, interrupted)),
    )
    jax.tree.map(
        np.testing.assert_array_equal,
        load_backbone_variables(interrupted),
        load_backbone_variables(vknet_run),
    )
    head = sldisent.load(interrupted).variables["params"]["head0"]
    embeddings = np.frombuffer(features, "<f4").reshape(len(full_store.split("train")), -1)
    np.testing.assert_allclose(
        [
            heads["location"].probabilities
            for heads in sldisent.evaluate(interrupted, split="train").predictions
        ],
        jax.nn.softmax(embeddings @ head["kernel"] + head["bias"]),
        atol=1e-5,
    )
