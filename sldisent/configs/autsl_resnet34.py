"""Table 4 of Erdoğan and Baytaş: ResNet-34 on AUTSL. A row is a variant.

sldisent train --config autsl_resnet34:ot --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import autsl_shallow

ROWS = ("baseline", "ot", "reversal+kl", "mse", "kl")
COLUMNS = autsl_shallow.COLUMNS


def get_config(variant: str = "baseline") -> ConfigDict:
    config = autsl_shallow.get_config(variant)
    config.model.backbone = "resnet34"
    return config
