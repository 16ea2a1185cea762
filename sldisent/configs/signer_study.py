"""The first paper's Table 1 at a size for a laptop, beside `few_signers`. See docs/results.md.

sldisent sweep --config signer_study --data DATA --workdir DIR --seeds 0 1 2 3 4
"""

from ml_collections import ConfigDict

from sldisent.config import default_config, with_terms
from sldisent.configs import bosphorus_shallow, few_signers

_FEW_SIGNERS = "few_signers"

ROWS = {
    **{variant: [variant] for variant in (*bosphorus_shallow.ROWS, "ridge")},
    "few_signers:baseline": ["few_signers+baseline"],
    "few_signers": ["few_signers"],
    **{
        f"few_signers, {count} signers": [f"few_signers+data.train_signer_count={count}"]
        for count in (3, 2)
    },
}
AGAINST = "baseline"
COLUMNS = ("top1", "probe_spatial", "probe_temporal")


def get_config(variant: str = "baseline") -> ConfigDict:
    recipe, *terms = variant.split("+", 1)
    if recipe == _FEW_SIGNERS:
        return few_signers.get_config(*terms)
    # As in the paper, there is no augmentation. BatchNorm makes a short schedule sufficient.
    config = default_config()
    config.model.update(
        lstm_size=256,
        normalise="clip",
        batch_norm=True,
        conv_batch_norm=True,
        readout="mean",
        dropout=0.2,
    )
    config.data.update(frames=6, size=48)
    config.loss.update(label_smoothing=0.1, terms_from=0.1)
    config.optimizer.update(
        name="adamw",
        learning_rate=2e-3,
        schedule="cosine",
        warmup=0.05,
        weight_decay=0.05,
        clip_norm=5.0,
    )
    config.train.update(
        epochs=4, least_steps=400, paired=True, validate_every=400, checkpoint_every=400
    )
    return with_terms(config, variant, reversal=0.3, kl=0.3, ot=0.3, mse=10.0, ridge=0.3)
