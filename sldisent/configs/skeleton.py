"""One small network on keypoints alone. It trains in about a minute on a laptop.

sldisent train --config skeleton --data DATA --workdir RUN
sldisent sweep --config skeleton --data DATA --workdir DIR
"""

from ml_collections import ConfigDict

from sldisent.config import ABLATION, default_config, with_terms

ROWS = ABLATION


def get_config(variant: str = "baseline") -> ConfigDict:
    config = default_config()
    config.model.update(backbone="skeleton", dropout=0.05)
    config.data.update(trim_rest=True, mirror_left_handed=True)
    config.augment.update(time=0.15, mirror=0.1, shift=0.05, zoom=0.25, rotation=20.0, hide=0.3)
    config.loss.label_smoothing = 0.05
    config.optimizer.update(
        name="muon", learning_rate=4e-3, schedule="cosine", warmup=0.05, weight_decay=0.3
    )
    config.train.update(
        epochs=40,
        least_steps=500,
        batch_size=32,
        precision="float32",
        validate_every=250,
        checkpoint_every=1000,
    )
    return with_terms(config, variant, reversal=0.1, kl=0.1, ot=0.1, ridge=0.3)
