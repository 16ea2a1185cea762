"""Fine-tuning of the shipped run `asl2000`, for corpora with few clips of each sign.

sldisent train --config finetune --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import skeleton


def get_config(variant: str = "baseline") -> ConfigDict:
    config = skeleton.get_config(variant)
    config.model.update(weights="asl2000", imprint=True, cosine_scale=8.0, dropout=0.2)
    config.loss.label_smoothing = 0.0
    config.optimizer.update(learning_rate=2e-3, weight_decay=0.05)
    config.train.update(epochs=20, least_steps=200, validate_every=200)
    return config
