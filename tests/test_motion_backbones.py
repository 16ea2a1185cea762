"""The backbones with convolutions over time against PyTorch, and their encoder's learning rate."""

import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

import sldisent
from sldisent.config.loading import load_config
from sldisent.errors import UserError
from sldisent.models.network import build_network, get_variable_shapes, initialise_variables
from sldisent.runs.history import read_history
from sldisent.training.optimizer import make_optimizer

SETTINGS = {
    "data.frames": 4,
    "data.size": 32,
    "model.width": 0.125,
    "model.normalise": "imagenet",
    "model.centres": 1,
}
FRAMES = np.random.default_rng(0).integers(256, size=(5, 4, 32, 32, 3), dtype=np.uint8)
TORCH_NAMES = {
    r"^encoder\.": "frame_encoder.",
    r"(layer\d)_(\d)_": r"\1.\2.",
    r"(conv\d|downsample)_": r"\1.",
    r"^motion\.offset_norm": "offset_norm",
    r"^(?:motion\.)?(mix|time\d|wide|projection)\.": r"encoder.\1.linear.",
    r"^(?:motion\.)?(mix|time\d|wide|projection)_norm": r"encoder.\1.norm",
    r"(kernel|scale)$": "weight",
    r"^head0\.": "",
}


def build_tiny_network(config_name):
    return build_network(load_config(config_name, SETTINGS), {"gloss": "abc"}, signer_count=0)


def convert_to_torch_layout(params):
    arrays = {}
    for name, value in flatten_dict(params, sep=".").items():
        for pattern, replacement in TORCH_NAMES.items():
            name = re.sub(pattern, replacement, name)
        axes = {4: (3, 2, 0, 1), 2: (1, 0)}.get(value.ndim)
        arrays[name] = np.array(value[0] if name == "directions" else value.transpose(axes))
    return arrays


@pytest.mark.parametrize("config_name", ["shallow", "resnet18"])
def test_training_logits_and_gradients_match_pytorch(config_name):
    torch = pytest.importorskip("torch")
    from torch_models import MotionNetwork

    network = build_tiny_network(config_name)
    variables = initialise_variables(network, seed=0)
    reference = MotionNetwork(f"{config_name}_tcn", 32, 3, dropout=0.0, channel_count=16)
    parameters = convert_to_torch_layout(variables["params"])
    assert parameters.keys() == dict(reference.named_parameters()).keys()
    reference.load_state_dict(jax.tree.map(torch.tensor, parameters), strict=False)

    def compute_loss(params):
        outputs, _ = network.apply(
            variables | {"params": params}, FRAMES, training=True, mutable=True
        )
        return (outputs.logits["gloss"] ** 2).sum(), outputs.logits["gloss"]

    gradients, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"])
    pixels = (FRAMES / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    expected_logits = reference(torch.tensor(pixels).float().flatten(0, 1).permute(0, 3, 1, 2), 5)
    expected_logits.square().sum().backward()

    np.testing.assert_allclose(logits, expected_logits.detach(), atol=1e-3)
    for name, gradient in convert_to_torch_layout(gradients).items():
        expected = reference.get_parameter(name).grad.numpy()
        # The gradient of a bias before a BatchNorm is only rounding error.
        assert np.linalg.norm(gradient - expected) < 2e-2 * np.linalg.norm(expected) + 1e-3, name


def test_three_stages_load_from_weights_of_four_stage_resnet(tmp_path):
    pytest.importorskip("torch")
    from test_torch_parity import save_timm_weights
    from torch_models import BLOCKS, ResNet

    network = build_tiny_network("resnet18")
    path = tmp_path / "weights.safetensors"

    def load_weights(name):
        tensors = safetensors.numpy.load_file(save_timm_weights(ResNet(BLOCKS[name]), path))
        variables = get_variable_shapes(network)
        return tensors, network.backbone.load_pretrained_variables(variables, str(path))

    tensors, variables = load_weights("resnet18")
    np.testing.assert_array_equal(
        variables["params"]["encoder"]["layer3_1_conv2"]["kernel"].transpose(3, 2, 0, 1),
        tensors["layer3.1.conv2.weight"],
    )
    with pytest.raises(UserError, match="is unexpected"):
        load_weights("resnet34")


@pytest.mark.parametrize("optimizer_name", ["adam", "adamw", "muon"])
def test_encoder_rate_factor_equals_lower_rate_for_encoder_only(optimizer_name):
    rng = np.random.default_rng(0)
    params, gradients = (
        {name: {"kernel": rng.normal(size=(3, 4)).astype("f")} for name in ("encoder", "motion")}
        for _ in range(2)
    )

    def compute_updates(learning_rate, encoder_rate_factor):
        settings = {
            "optimizer.name": optimizer_name,
            "optimizer.learning_rate": learning_rate,
            "optimizer.encoder_rate_factor": encoder_rate_factor,
        }
        optimizer = make_optimizer(load_config("shallow", settings), steps=10)
        return jax.jit(optimizer.update)(gradients, optimizer.init(params), params)[0]

    actual = compute_updates(0.1, 0.25)
    for name, learning_rate in (("encoder", 0.025), ("motion", 0.1)):
        expected = compute_updates(learning_rate, 1.0)
        np.testing.assert_allclose(actual[name]["kernel"], expected[name]["kernel"], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("config_name", ["shallow", "resnet18"])
def test_recipe_lowers_pose_error_and_exports(config_name, store, manifest, tmp_path):
    run = tmp_path / "run"
    settings = {"model.weights": "", "train.batch_size": 4, "train.steps": 30}
    sldisent.train(config_name, store.path, run, SETTINGS | settings)
    errors = [row["loss/pose"] for row in read_history(run / "metrics.jsonl") if "loss" in row]
    assert np.mean(errors[-5:]) < 0.8 * np.mean(errors[:5])

    entry = store.split("test")[0]
    files = manifest.parent / entry.video, manifest.parent / entry.keypoints
    recognizer = sldisent.load(run)
    program_path, *_ = sldisent.export(run, tmp_path / "model.jax")
    program = jax.export.deserialize(bytearray(program_path.read_bytes()))
    (actual,) = program.call(np.stack(recognizer.inputs(*files)))["gloss"]
    np.testing.assert_allclose(actual, recognizer.predict(*files)["gloss"].probabilities, atol=1e-5)
