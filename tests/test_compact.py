"""The compact backbone against PyTorch, and the `few_signers` config from training to export."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import sldisent
from sldisent.models.backbones.base import Mode
from sldisent.models.backbones.compact import CompactEncoder
from sldisent.runs.history import read_history

SETTINGS = {
    "data.frames": 4,
    "data.size": 32,
    "model.width": 0.25,
    "train.batch_size": 6,
    "train.accumulate": 3,
    "train.steps": 4,
}


def test_encoder_output_and_gradient_match_pytorch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    rng = np.random.default_rng(0)
    frames = rng.normal(size=(6, 32, 32, 3)).astype(np.float32)
    cotangent = rng.normal(size=(6, 7)).astype(np.float32)
    encoder = CompactEncoder((4, 5, 6, 7), Mode(True, np.float32, None, False))
    variables = jax.jit(encoder.init)(jax.random.key(0), frames)

    @jax.jit
    def compute_output_and_gradient(params):
        def encode_frames(params):
            return encoder.apply(variables | {"params": params}, frames, mutable="batch_stats")[0]

        output, pullback = jax.vjp(encode_frames, params)
        return output, *pullback(cotangent)

    actual, actual_gradient = compute_output_and_gradient(variables["params"])

    params = jax.tree.map(lambda x: torch.tensor(np.array(x)).requires_grad_(), variables["params"])

    def apply_norm(x, name):
        return functional.batch_norm(x, None, None, *map(params[name].get, ("scale", "bias")), True)

    def convolve_features(x, name, size, **options):
        kernel = params[name]["kernel"].reshape(size, size, x.shape[1], -1)
        return functional.conv2d(x, kernel.permute(3, 2, 0, 1), **options)

    axis = torch.tensor([-0.75, -0.25, 0.25, 0.75])
    coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="xy"))[None]
    x = torch.tensor(frames).permute(0, 3, 1, 2)
    x = apply_norm(convolve_features(x, "patch", 4, stride=4), "norm1").relu()
    x = apply_norm(convolve_features(x, "conv2", 3, stride=2, padding=1), "norm2")
    x = (x + convolve_features(coordinates, "position", 1)).relu()
    x = apply_norm(convolve_features(x, "conv3", 3, padding=1), "norm3").relu()
    x = apply_norm(convolve_features(x, "wide", 1), "norm4").relu().amax((2, 3))
    expected = apply_norm(x @ params["projection"]["kernel"], "projection_norm")
    expected.backward(torch.tensor(cotangent))

    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)
    expected_gradient = ravel_pytree(jax.tree.map(lambda x: x.grad.numpy(), params))[0]
    np.testing.assert_allclose(ravel_pytree(actual_gradient)[0], expected_gradient, atol=2e-3)


def test_few_signers_trains_explains_and_exports(full_store, manifest, tmp_path):
    run = tmp_path / "run"
    sldisent.train("few_signers:ridge", full_store.path, run, SETTINGS | {"data.split": "none"})
    last_step = read_history(run / "metrics.jsonl")[-1]
    assert last_step["loss/ridge"] != 0

    video = manifest.parent / full_store.split("test")[0].video
    recognizer = sldisent.load(run)
    expected = recognizer.predict(video)["gloss"]
    (explanation,) = sldisent.explain(run, video, fast=True)
    program_path, *_ = sldisent.export(run, tmp_path / "model.jax")
    program = jax.export.deserialize(bytearray(program_path.read_bytes()))
    (actual,) = program.call(np.stack(recognizer.inputs(video)))["gloss"]

    assert explanation.label == expected.answer()[0]
    np.testing.assert_allclose(actual, expected.probabilities, atol=1e-5)
