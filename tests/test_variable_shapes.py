"""Parameter paths and shapes are part of the checkpoint format."""

import json
from pathlib import Path

import pytest
from flax import traverse_util

from sldisent.config.loading import load_config
from sldisent.models.network import build_network, get_variable_shapes

RELEASED_SHAPES = json.loads(
    (Path(__file__).parent / "formats/v1/variable_shapes.json").read_text()
)
# The settings that the run.json of a version 1 run has.
OVERRIDES = {
    "shallow:reversal": {"model.backbone": "shallow", "data.size": 128},
    "resnet18": {"model.backbone": "resnet18"},
    "resnet34": {"model.backbone": "resnet34"},
    "components": {"model.streams": "keypoints"},
    "recommended:reversal": {"model.members": 4, "model.width": 1.5, "model.centres": 1},
}


@pytest.mark.parametrize("config_name", RELEASED_SHAPES)
def test_variable_paths_and_shapes_match_version_1(config_name):
    config = load_config(config_name, OVERRIDES.get(config_name, {}))
    network = build_network(config, dict.fromkeys(config.model.heads, "abc"), 4)
    shapes = traverse_util.flatten_dict(get_variable_shapes(network), sep="/")
    assert {path: list(x.shape) for path, x in shapes.items()} == RELEASED_SHAPES[config_name]
