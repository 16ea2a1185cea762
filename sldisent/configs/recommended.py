"""The most accurate recipe that we found for a laptop: an ensemble of skeleton networks.

sldisent train --config recommended --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import skeleton


def get_config(variant: str = "baseline") -> ConfigDict:
    config = skeleton.get_config(variant)
    config.model.update(members=6, centres=3)
    config.optimizer.update(learning_rate=8e-3, weight_decay=0.5)
    # Muon's orthogonalisation costs the same for any `batch_size`, so a larger one is faster.
    config.train.update(epochs=60, batch_size=64)
    return config
