"""The recipe of the shipped run `asl2000`: glosses and five components from a large corpus.

sldisent train --config pretrain --data DATA --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import skeleton

COMPONENTS = ("location", "minor_location", "movement", "handshape", "sign_type")


def get_config(variant: str = "baseline") -> ConfigDict:
    config = skeleton.get_config(variant)
    config.model.update(heads=("gloss", *COMPONENTS))
    # Repeating frames to reach 25 fps would turn a low frame rate's movement into steps.
    config.data.fps = 0.0
    config.loss.head_weights = tuple(f"{name}=0.5" for name in COMPONENTS)
    config.optimizer.update(learning_rate=6e-3, weight_decay=1.0)
    config.train.update(epochs=50, batch_size=128, validate_every=1000)
    return config
