"""Pre-training VKNet on glosses, with the release's optimiser. Needs the full view and keypoints.

sldisent train --config vknet --data DATA --workdir RUN
sldisent train --config vknet:small --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.config import default_config, with_terms


def get_config(variant: str = "baseline", others: tuple[str, ...] = ()) -> ConfigDict:
    config = with_terms(default_config(), variant, (*others, "small"))
    config.model.update(backbone="vknet", ensemble=True)
    config.data.update(frames=64, size=224)
    config.augment.update(window=True, crop=0.3, colour=0.3)
    config.loss.label_smoothing = 0.2
    config.optimizer.update(
        learning_rate=1e-3, beta2=0.998, weight_decay=1e-3, schedule="cosine_by_epoch"
    )
    config.train.update(batch_size=4, rematerialise=True)
    if "small" in variant.split("+"):
        config.model.width = 0.125
        config.data.update(frames=16, size=128, fps=6.25)  # The same 2.56 s.
        config.train.update(batch_size=8, rematerialise=False, epochs=20)
    return config
