import jax
import numpy as np
import pytest
import synthetic
from conftest import build_modality
from flax.traverse_util import flatten_dict

from sldisent.config.loading import load_config
from sldisent.io.video import VideoArray
from sldisent.models.backbones.vknet import VKNetBackbone
from sldisent.models.network import build_network, get_variable_shapes
from sldisent.weights.release import LAYOUTS, convert_tensors

torch = pytest.importorskip("torch")
torch_vknet = pytest.importorskip("torch_vknet")

# Compile time grows with depth. The first 6 layers of a stream contain the stem, a max-pool, both
# kinds of lateral and an Inception block; later layers repeat these at other sizes.
TRUNCATED_STAGES = (range(1), range(1, 4), range(4, 6))
TRUNCATED_EMBEDDING_SIZE = 160


def test_training_logits_and_gradients_match_pytorch(monkeypatch):
    monkeypatch.setattr("sldisent.models.backbones.vknet.STAGES", TRUNCATED_STAGES)
    monkeypatch.setattr(VKNetBackbone, "embedding_size", TRUNCATED_EMBEDDING_SIZE)
    config = load_config(
        "vknet:small", {"data.fps": 0, "data.size": 64, "train.rematerialise": True}
    )
    network = build_network(config, {"gloss": "abcde"}, signer_count=0)
    shapes = get_variable_shapes(network)
    torch.manual_seed(0)
    reference = torch_vknet.VKNet(5, config.model.width, TRUNCATED_STAGES[-1].stop).double()
    tensors = {key: value.numpy() for key, value in reference.state_dict().items()}
    variables = convert_tensors(tensors, LAYOUTS[0], shapes, "reference")
    clips = [(synthetic.make_video(seed), synthetic.make_keypoints(seed)) for seed in range(2)]
    windows = [
        build_modality(config).preprocess_video(VideoArray(video, 25), keypoints)[0]
        for video, keypoints in clips
    ]
    batch = jax.tree.map(lambda *x: np.stack(x), *windows)

    def compute_loss(params, batch):
        outputs, _ = network.apply(
            variables | {"params": params}, batch, training=True, mutable=True
        )
        return (outputs.members["gloss"] ** 2).sum(), outputs.members["gloss"]

    gradients, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"], batch)

    inputs = zip(*(torch_vknet.preprocess_clip(*clip, 16, 64) for clip in clips), strict=True)
    head_logits = reference([torch.cat(x).double() for x in inputs])
    expected_logits = torch.stack(list(head_logits.values()), 1)
    expected_logits.square().sum().backward()
    np.testing.assert_allclose(logits, expected_logits.detach(), atol=1e-4)
    tensors = {key: value.grad.numpy() for key, value in reference.named_parameters()}
    expected = flatten_dict(
        convert_tensors(tensors, LAYOUTS[0], {"params": shapes["params"]}, "reference")["params"]
    )
    errors = {
        key: np.linalg.norm(actual - expected[key]) / np.linalg.norm(expected[key])
        for key, actual in flatten_dict(gradients).items()
    }
    assert np.median(list(errors.values())) < 1e-3
    # Rounding can flip the sign of a ReLU's input, which perturbs the gradient of a small layer.
    assert max(errors.values()) < 0.05, max(errors, key=errors.get)
