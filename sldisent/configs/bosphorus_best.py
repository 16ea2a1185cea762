"""Table 5 of Erdoğan and Baytaş, for BosphorusSign22k: macro scores of the best models.

sldisent sweep --config bosphorus_best --data DATA --workdir DIR
"""

from ml_collections import ConfigDict

from sldisent.configs import bosphorus_resnet18, bosphorus_shallow

ROWS = ("baseline", "reversal+mse", "deep+baseline", "deep+mse")
COLUMNS = ("top1", "macro_precision", "macro_recall", "macro_f1")


def get_config(variant: str = "baseline") -> ConfigDict:
    terms = variant.removeprefix("deep+")
    return (bosphorus_shallow if terms == variant else bosphorus_resnet18).get_config(terms)
