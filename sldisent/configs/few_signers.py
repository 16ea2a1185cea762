"""A small RGB network for a studio corpus with few signers. It needs no keypoints.

sldisent train --config few_signers --data DATA --workdir RUN
sldisent sweep --config few_signers --data DATA --workdir DIR --variants baseline ridge
"""

from ml_collections import ConfigDict

from sldisent.config import default_config, with_terms


def get_config(variant: str = "ridge") -> ConfigDict:
    config = default_config()
    config.model.update(backbone="compact", normalise="clip", dropout=0.1)
    config.data.update(frames=8, size=96, trim_rest=True, mirror_left_handed=True, spotlight=0.8)
    config.augment.update(time=0.15, shift=0.06, zoom=0.15, rotation=10.0)
    config.loss.update(label_smoothing=0.1, terms_from=0.1)
    config.optimizer.update(
        name="muon", learning_rate=3e-2, schedule="cosine", warmup=0.05, weight_decay=0.1
    )
    config.train.update(
        epochs=8, least_steps=500, paired=True, validate_every=400, checkpoint_every=400
    )
    return with_terms(config, variant, reversal=0.1, kl=0.1, ot=0.1)
