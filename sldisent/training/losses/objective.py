"""The training objective (Eq. 8), a function of the outputs for a full batch."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from ml_collections import ConfigDict

from sldisent.config.settings import parse_head_weights
from sldisent.training.losses.asymmetric import compute_asymmetric_loss
from sldisent.training.losses.regularisers import (
    compute_kl_from_uniform,
    compute_mean_squared_error,
    compute_transport_cost,
)

if TYPE_CHECKING:
    from sldisent.models.network import Outputs

type Weights = Float[Array, " batch"]

_HUBER_DELTA = 0.5


class Targets(NamedTuple):
    """Labels and signers, negative where unknown, and each clip's weight in each mean.

    Weights sum to 1 over the batch, so the losses of its microbatches sum to the batch's loss.
    """

    labels: dict[str, Int[Array, " batch *classes"]]
    signers: Int[Array, " batch"]
    label_weights: dict[str, Weights]
    signer_weights: Weights
    pair_weights: Weights  # Both clips of a pair hold the pair's weight.
    clip_weights: Weights


def _normalise_mask(mask: Array) -> Weights:
    return mask / jnp.maximum(mask.sum(), 1)


def make_targets(
    labels: dict[str, Int[Array, " batch *classes"]], signers: Int[Array, " batch"]
) -> Targets:
    """Return the `Targets` of a full batch.

    Clips 2i and 2i + 1 are a pair if their `labels` agree in every head, at least one label is
    known, and their `signers` are known and different.
    """
    partner = np.arange(len(signers)) ^ 1  # 1, 0, 3, 2, ...
    labels_by_head = {head: indices.reshape(len(signers), -1) for head, indices in labels.items()}
    all_labels = jnp.hstack(list(labels_by_head.values()))
    paired = (all_labels >= 0).any(axis=1) & (all_labels == all_labels[partner]).all(axis=1)
    paired &= jnp.minimum(signers, signers[partner]) >= 0
    paired &= signers != signers[partner]

    label_weights = {
        head: _normalise_mask(indices[:, 0] >= 0) for head, indices in labels_by_head.items()
    }
    return Targets(
        labels,
        signers,
        label_weights,
        _normalise_mask(signers >= 0),
        2 * _normalise_mask(paired),
        _normalise_mask(jnp.ones_like(paired)),
    )


def compute_cross_entropy(
    logits: Float[Array, "*batch classes"], labels: Int[Array, "*batch"], smoothing: float = 0.0
) -> Float[Array, "*batch"]:
    """Return the cross-entropy of `logits` for each of `labels` (Eq. 9 and 10).

    `smoothing`, in [0, 1], is the weight of the uniform distribution in the target.
    """
    return optax.softmax_cross_entropy(
        logits, optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[-1]), smoothing)
    )


def compute_pose_error(
    predicted: Float[Array, "batch time size"], targets: Float[Array, "batch time size"]
) -> Float[Array, " batch"]:
    """Return each clip's mean smooth L1 error over the `targets` that are not NaN, or 0."""
    is_known = ~jnp.isnan(targets)
    differences = jnp.where(is_known, predicted - targets, 0)
    errors = optax.huber_loss(differences, delta=_HUBER_DELTA) / _HUBER_DELTA
    return errors.sum(axis=(1, 2)) / jnp.maximum(is_known.sum(axis=(1, 2)), 1)


def _sum_weighted(values: Array, weights: Weights) -> Array:
    return jnp.sum(values * weights)


def compute_objective(
    outputs: "Outputs", targets: Targets, config: ConfigDict, ramp: Float[Array, ""] | float = 1.0
) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Return the total loss, and metrics that include each unweighted term.

    Args:
        outputs: The outputs of the network for a batch or microbatch.
        targets: The corresponding rows of `make_targets`.
        config: `config.loss` has the weight of each term.
        ramp: A multiplier for the weights of the KL, OT, MSE and ridge terms.
    """
    total = jnp.zeros(())
    metrics = {}
    loss_config = config.loss

    def add_term(name: str, weight: Array | float, value: Array) -> None:
        nonlocal total
        total += weight * value
        metrics[f"loss/{name}"] = value

    for head, weight in parse_head_weights(config).items():
        labels = targets.labels[head]
        label_weights = targets.label_weights[head]
        if head in config.model.multi_label:
            asymmetric_options = {
                key: loss_config[key] for key in ("gamma_negative", "gamma_positive", "margin")
            }
            losses = compute_asymmetric_loss(
                outputs.members[head], labels[:, None], **asymmetric_options
            )
            correct = ((outputs.logits[head] > 0) == labels).all(axis=-1)
        else:
            losses = compute_cross_entropy(
                outputs.members[head], labels[:, None], loss_config.label_smoothing
            )
            correct = outputs.logits[head].argmax(axis=-1) == labels
        add_term(f"head/{head}", weight, _sum_weighted(losses.sum(axis=1), label_weights))
        metrics[f"accuracy/head/{head}"] = _sum_weighted(correct, label_weights)

    if outputs.poses is not None:
        errors = compute_pose_error(*outputs.poses)
        add_term("pose", loss_config.pose, _sum_weighted(errors, targets.clip_weights))

    signer = outputs.signer
    pair_weights = targets.pair_weights[::2]
    if signer is not None:
        losses = compute_cross_entropy(signer.reversed, targets.signers)
        add_term("signer", 1, _sum_weighted(losses, targets.signer_weights))
        metrics["accuracy/signer"] = _sum_weighted(
            signer.reversed.argmax(axis=-1) == targets.signers, targets.signer_weights
        )
    if signer is not None and loss_config.kl:
        add_term(
            "kl",
            ramp * loss_config.kl,
            _sum_weighted(compute_kl_from_uniform(signer.direct), targets.clip_weights),
        )
    if signer is not None and loss_config.ot:
        pair_logits = signer.time_averaged[::2], signer.time_averaged[1::2]
        cost, converged = compute_transport_cost(
            *pair_logits, pair_weights > 0, loss_config.ot_epsilon
        )
        add_term("ot", ramp * loss_config.ot, _sum_weighted(cost, pair_weights))
        metrics["ot_converged"] = _sum_weighted(converged, targets.clip_weights)
    if outputs.explained_variance is not None:
        add_term(
            "ridge",
            ramp * loss_config.ridge,
            _sum_weighted(outputs.explained_variance, targets.signer_weights),
        )
    if loss_config.mse:
        add_term(
            "mse",
            ramp * loss_config.mse,
            _sum_weighted(
                compute_mean_squared_error(outputs.temporal[::2], outputs.temporal[1::2]),
                pair_weights,
            ),
        )
    return total, {"loss": total, **metrics}
