import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import flatten_dict

from sldisent.config.loading import load_config
from sldisent.errors import UserError
from sldisent.models.network import build_network, initialise_variables
from sldisent.models.timm_weights import find_timm_weights, load_timm_weights

torch = pytest.importorskip("torch")
torch_models = pytest.importorskip("torch_models")

FRAMES = np.random.default_rng(0).integers(256, size=(3, 4, 48, 48, 3), dtype=np.uint8)


def build_models(backbone, normalise="imagenet", batch_norm=False):
    overrides = {"model.backbone": backbone, "model.normalise": normalise, "model.lstm_size": 16}
    overrides |= {"model.batch_norm": batch_norm, "model.conv_batch_norm": batch_norm}
    config = load_config("bosphorus_shallow", overrides | {"data.frames": 4, "data.size": 48})
    network = build_network(config, {"gloss": "abcde"}, signer_count=0)
    torch.manual_seed(0)
    return (
        network,
        initialise_variables(network, seed=0),
        torch_models.Network(backbone, 48, 16, 5, "last", 0.0, batch_norm, batch_norm),
    )


def make_torch_frames():
    frames = (FRAMES.reshape(-1, 48, 48, 3) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(frames, dtype=torch.float32).permute(0, 3, 1, 2)


def convert_to_torch_layout(params):
    lstm = {
        "lstm.input.kernel": "lstm.weight_ih_l0",
        "lstm.input.bias": "lstm.bias_ih_l0",
        "lstm.kernel": "lstm.weight_hh_l0",
    }
    tensors = {}
    for key, value in flatten_dict(params, sep=".").items():
        name = lstm.get(
            key, key.replace("_", ".").replace("kernel", "weight").replace("scale", "weight")
        )
        tensors[name] = torch.tensor(
            np.array(value.transpose(3, 2, 0, 1) if value.ndim == 4 else value.T)
        )
    return tensors


def load_torch_params(reference, params):
    assert not reference.load_state_dict(
        convert_to_torch_layout(params), strict=False
    ).unexpected_keys
    reference.lstm.bias_hh_l0.data.zero_()


@pytest.mark.parametrize("backbone", ["shallow", "resnet18"])
def test_training_logits_and_gradients_match_pytorch(backbone):
    network, variables, reference = build_models(backbone, batch_norm=backbone == "shallow")
    load_torch_params(reference, variables["params"])

    def compute_loss(params):
        outputs, _ = network.apply(
            variables | {"params": params}, FRAMES, training=True, mutable=True
        )
        return (outputs.logits["gloss"] ** 2).sum(), outputs.logits["gloss"]

    gradients, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"])
    expected_logits = reference(make_torch_frames(), 3)
    expected_logits.square().sum().backward()

    np.testing.assert_allclose(logits, expected_logits.detach(), atol=1e-4)
    for name, gradient in convert_to_torch_layout(gradients).items():
        expected = reference.get_parameter(name).grad
        assert (gradient - expected).norm() < 2e-2 * expected.norm(), name


def test_per_clip_normalisation_matches_pytorch():
    network, variables, reference = build_models("shallow", normalise="clip")
    load_torch_params(reference, variables["params"])
    frames = (FRAMES * np.random.default_rng(1).uniform(0.2, 1, (3, 1, 1, 1, 3))).astype(np.uint8)
    centred = frames / 255 - (frames / 255).mean(axis=(1, 2, 3), keepdims=True)
    pixels = centred / (centred.std(axis=(1, 2, 3, 4), keepdims=True) + 0.04)

    logits = jax.jit(network.apply)(variables, frames).logits["gloss"]

    expected = reference(
        torch.tensor(pixels, dtype=torch.float32).flatten(0, 1).permute(0, 3, 1, 2), 3
    )
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)


def assert_same_embeddings(network, variables, reference, path):
    tensors = {
        name: torch.tensor(value) for name, value in safetensors.numpy.load_file(path).items()
    }
    load_torch_params(reference, variables["params"])
    report = reference.encoder.load_state_dict(tensors, strict=False)
    assert report.missing_keys == ["projection.weight", "projection.bias"]

    embeddings = jax.jit(network.apply)(load_timm_weights(variables, path), FRAMES).spatial

    expected = reference.eval().encoder(make_torch_frames()).detach().numpy()
    np.testing.assert_allclose(
        embeddings.reshape(12, -1), expected, atol=1e-4 * np.abs(expected).max()
    )


def save_timm_weights(encoder, path):
    tensors = {
        name.replace("projection", "fc"): value.numpy()
        for name, value in encoder.state_dict().items()
    }
    rng = np.random.default_rng(0)
    for name, value in tensors.items():
        if value.ndim == 1:
            tensors[name] = value + rng.uniform(-0.3, 0.3, value.shape).astype(np.float32)
    safetensors.numpy.save_file(tensors, path)
    return path


def test_local_timm_file_embeddings_match_pytorch(tmp_path):
    network, variables, reference = build_models("resnet34")
    path = save_timm_weights(reference.encoder, tmp_path / "weights.safetensors")
    assert_same_embeddings(network, variables, reference, find_timm_weights(str(path), "resnet34"))

    _, resnet18_variables, resnet18_reference = build_models("resnet18")
    with pytest.raises(UserError, match=r"layer\d\.\d\.\w+\.\w+ is unexpected"):
        load_timm_weights(resnet18_variables, path)
    with pytest.raises(UserError, match=r"layer1\.2\.\w+\.\w+ is missing"):
        load_timm_weights(variables, save_timm_weights(resnet18_reference.encoder, path))
    path.write_text("not weights")
    with pytest.raises(UserError, match="not a safetensors file"):
        load_timm_weights(variables, path)


@pytest.mark.parametrize("backbone", ["resnet18", "resnet34"])
def test_imagenet_embeddings_match_pytorch(backbone):
    path = huggingface_hub.try_to_load_from_cache(f"timm/{backbone}.a1_in1k", "model.safetensors")
    if not isinstance(path, str):
        pytest.skip(f"needs `hf download timm/{backbone}.a1_in1k model.safetensors`")
    assert_same_embeddings(*build_models(backbone), path)
