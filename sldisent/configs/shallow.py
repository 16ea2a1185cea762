"""The paper's shallow encoder under convolutions over time, with a recipe for small corpora.

sldisent train --config shallow --data DATA --workdir RUN
sldisent train --config shallow:reversal+kl --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.config import ABLATION, default_config, with_terms

ROWS = ABLATION


def get_config(variant: str = "baseline") -> ConfigDict:
    config = default_config()
    config.model.update(backbone="shallow_tcn", normalise="clip", centres=3, dropout=0.2)
    config.data.update(frames=6, size=96, trim_rest=True, mirror_left_handed=True, spotlight=0.8)
    config.augment.update(time=0.15, shift=0.08, zoom=0.2, rotation=15.0, colour=0.3)
    config.loss.update(label_smoothing=0.1, pose=20.0)
    config.optimizer.update(
        name="muon", learning_rate=1e-2, schedule="cosine", warmup=0.05, weight_decay=0.3
    )
    config.train.update(epochs=20, least_steps=500, validate_every=400, checkpoint_every=400)
    # Until the heads learn something, the terms are best met by an encoder that ignores its input.
    config.loss.terms_from = 0.1
    return with_terms(config, variant, reversal=0.1, kl=0.1, ot=0.1, ridge=0.3)
