"""Table 5 of Erdoğan and Baytaş, for AUTSL: macro scores of the best models.

sldisent sweep --config autsl_best --data DATA --workdir DIR
"""

from ml_collections import ConfigDict

from sldisent.configs import autsl_resnet34, autsl_shallow

ROWS = ("baseline", "reversal+kl", "deep+baseline", "deep+mse")
COLUMNS = ("top1", "macro_precision", "macro_recall", "macro_f1")


def get_config(variant: str = "baseline") -> ConfigDict:
    terms = variant.removeprefix("deep+")
    return (autsl_shallow if terms == variant else autsl_resnet34).get_config(terms)
