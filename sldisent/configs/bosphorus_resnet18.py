"""Table 3 of Erdoğan and Baytaş: ResNet-18 on BosphorusSign22k. A row is a variant.

The paper does not explain its row "ResNet-18' + LSTM + MSE". Here it is `imagenet+mse`, and the
other rows start from random weights.

sldisent train --config bosphorus_resnet18:mse --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import bosphorus_shallow

ROWS = ("baseline", "mse", "imagenet+mse", "reversal", "ot")
COLUMNS = bosphorus_shallow.COLUMNS


def get_config(variant: str = "baseline") -> ConfigDict:
    terms = variant.removeprefix("imagenet+")
    config = bosphorus_shallow.get_config(terms)
    config.model.update(backbone="resnet18", weights="" if terms == variant else "imagenet")
    return config
