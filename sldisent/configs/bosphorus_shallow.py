"""Table 1 of Erdoğan and Baytaş: the shallow encoder on BosphorusSign22k. A row is a variant.

sldisent train --config bosphorus_shallow:reversal+mse --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.config import default_config, with_terms

ROWS = ("baseline", "mse", "reversal", "reversal+mse", "reversal+kl", "ot", "reversal+ot")
COLUMNS = ("top1", "top3", "top5")


def get_config(variant: str = "baseline") -> ConfigDict:
    return with_terms(default_config(), variant)
