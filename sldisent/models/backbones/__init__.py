"""The registry of backbones. No code outside this package depends on a backbone's name."""

import dataclasses
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from sldisent.data.views import View
from sldisent.errors import UserError
from sldisent.models.backbones.base import Backbone
from sldisent.models.backbones.compact import CompactBackbone
from sldisent.models.backbones.plugins import (
    DeclaredSettings,
    check_plugin_class,
    load_entry_point,
    load_plugin_class,
    parse_plugin_reference,
)
from sldisent.models.backbones.resnet import (
    ResNet18Backbone,
    ResNet18MotionBackbone,
    ResNet34Backbone,
    ResNet34MotionBackbone,
)
from sldisent.models.backbones.shallow import ShallowBackbone, ShallowMotionBackbone
from sldisent.models.backbones.skeleton import SkeletonBackbone
from sldisent.models.backbones.vknet import VKNetBackbone

BACKBONES: dict[str, type[Backbone]] = {
    "shallow": ShallowBackbone,
    "resnet18": ResNet18Backbone,
    "resnet34": ResNet34Backbone,
    "shallow_tcn": ShallowMotionBackbone,
    "resnet18_tcn": ResNet18MotionBackbone,
    "resnet34_tcn": ResNet34MotionBackbone,
    "compact": CompactBackbone,
    "vknet": VKNetBackbone,
    "skeleton": SkeletonBackbone,
}
ENTRY_POINT_GROUP = "sldisent.backbones"


def find_backbone_class(name: str, run_directory: Path | None = None) -> type[Backbone]:
    """Return the class that `name` refers to: in `BACKBONES`, an entry point, or FILE.py:CLASS.

    A copy of the file in `run_directory` takes precedence over the file itself.
    """
    if name in BACKBONES:
        return BACKBONES[name]
    if reference := parse_plugin_reference(name, run_directory):
        backbone_class = load_plugin_class(reference)
    elif name in (installed := entry_points(group=ENTRY_POINT_GROUP)).names:
        backbone_class = load_entry_point(installed[name])
    else:
        names = ", ".join([*BACKBONES, *sorted(installed.names)])
        raise UserError(
            f"config.model.backbone must be one of {names} or FILE.py:CLASS, not {name!r}"
        )
    return check_plugin_class(backbone_class, name)


def build_backbone(
    config: ConfigDict, view: View | None = None, run_directory: Path | None = None
) -> Backbone:
    """Build and validate the backbone of `config`, for clips in `view`."""
    name = config.model.backbone
    backbone = find_backbone_class(name, run_directory).from_config(config, view)
    if name in BACKBONES:
        return backbone
    settings: Any = DeclaredSettings(backbone.config, name)
    return dataclasses.replace(backbone, config=settings)


def list_backbone_keys() -> frozenset[str]:
    """Return the config keys that have an effect only through a backbone or its modality."""
    keys = (key for backbone_class in BACKBONES.values() for key in backbone_class.get_all_keys())
    return frozenset(keys) - {"model.dropout"}  # The heads read it too.
