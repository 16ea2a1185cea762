"""Table 2 of Erdoğan and Baytaş: the shallow encoder on AUTSL. A row is a variant.

sldisent train --config autsl_shallow:reversal+kl --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import bosphorus_shallow

ROWS, COLUMNS = bosphorus_shallow.ROWS, bosphorus_shallow.COLUMNS


def get_config(variant: str = "baseline") -> ConfigDict:
    config = bosphorus_shallow.get_config(variant)
    config.optimizer.update(
        name="adamw",
        schedule="cyclical",
        min_learning_rate=1e-6,
        learning_rate=1e-4,
        weight_decay=0.01,
    )
    config.train.batch_size = 32
    return config
