"""ResNet-34 from ImageNet weights, with the recipe of `resnet18`.

sldisent train --config resnet34 --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import resnet18


def get_config(variant: str = "baseline") -> ConfigDict:
    config = resnet18.get_config(variant)
    config.model.backbone = "resnet34_tcn"
    return config
