"""Inoue et al.: location, movement and handshape from VKNet. The variants are its conditions.

sldisent train --config components --data DATA --workdir RUN
sldisent train --config components:pretrained+movement --data DATA --workdir RUN
sldisent train --config components:frozen --config.model.weights=RUN0 --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import vknet
from sldisent.data.entries import COMPONENTS

PRETRAINED_TASKS = tuple(f"pretrained+{name}" for name in COMPONENTS)
CONVERTED = "vknet-wlasl2000"  # Where the manual has `sldisent convert` put the release's weights.


def get_config(variant: str = "baseline") -> ConfigDict:
    config = vknet.get_config(variant, (*COMPONENTS, "pretrained", "frozen"))
    words = variant.split("+")
    heads = tuple(name for name in COMPONENTS if name in words) or COMPONENTS
    config.model.update(heads=heads, ensemble=False, dropout=0.2)
    config.data.update(split="auto", min_examples=5)
    config.loss.label_smoothing = 0.0
    config.optimizer.update(learning_rate=5e-5, beta2=0.999)
    if "small" in words:  # At the paper's rate, so few steps would learn next to nothing.
        config.optimizer.learning_rate = 1e-3
    if "pretrained" in words or "frozen" in words:
        config.model.weights = CONVERTED
    if "frozen" in words:
        config.model.freeze = True
        config.optimizer.learning_rate = 1e-3
        config.train.update(batch_size=32, epochs=100)
    return config
