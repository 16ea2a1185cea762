"""The first paper's encoder, at a small size for the synthetic signers of `sldisent demo`.

sldisent train --config demo --data sldisent-demo/data --workdir RUN
"""

from ml_collections import ConfigDict

from sldisent.configs import signer_study


def get_config(variant: str = "mse+ridge") -> ConfigDict:
    config = signer_study.get_config(variant)
    config.model.lstm_size = 128
    config.data.update(frames=4, size=32)
    config.augment.mirror = 0.5  # Some unseen signers are left-handed.
    config.train.update(steps=500, validate_every=100, checkpoint_every=500)
    return config
