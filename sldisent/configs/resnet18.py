"""ResNet-18 from ImageNet weights, with the recipe of `shallow`.

sldisent train --config resnet18 --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import shallow


def get_config(variant: str = "baseline") -> ConfigDict:
    config = shallow.get_config(variant)
    config.model.update(backbone="resnet18_tcn", weights="imagenet")
    config.data.size = 80
    config.optimizer.encoder_rate_factor = 0.15
    return config
