"""Learning-rate schedules and optimisers, from `config.optimizer`."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from ml_collections import ConfigDict

from sldisent.models.variables import is_backbone_group


def make_schedule(config: ConfigDict, steps: int) -> optax.Schedule:
    """Return the learning rate as a function of the step, including a linear warm-up.

    Args:
        config: `optimizer.schedule` is "constant", "cyclical" (Smith 2017, arXiv:1506.01186),
            "cosine" or "cosine_by_epoch". `optimizer.warmup` is a fraction of `steps`.
        steps: The total number of updates.
    """
    settings = config.optimizer
    rate_range = settings.learning_rate - settings.min_learning_rate

    def compute_range_fraction(step: jax.Array) -> ArrayLike:
        match settings.schedule:
            case "cosine":
                return optax.cosine_decay_schedule(1.0, steps)(step)
            case "cosine_by_epoch":
                epoch = jnp.floor((step + 0.5) / steps * config.train.epochs)
                return optax.cosine_decay_schedule(1.0, config.train.epochs)(epoch)
            case "cyclical":
                return 1 - jnp.abs(2 * (step % settings.cycle_steps) / settings.cycle_steps - 1)
            case _:
                return 1.0

    # `optax.linear_schedule` rounds differently from this warm-up and from the cyclical ramp,
    # so using it would change the losses of a seed, and of a resumed run.
    def compute_learning_rate(step: jax.Array) -> jax.Array:
        rate = settings.min_learning_rate + rate_range * compute_range_fraction(step)
        return rate * jnp.minimum(1, (step + 1) / max(1, settings.warmup * steps))

    return compute_learning_rate


def _select_muon_parameters(params: Any) -> Any:
    """Return Muon's axes for each backbone kernel in `params`, and None (AdamW) for other
    leaves.
    """

    def get_axes(path: Any, parameter: jax.Array) -> Any:
        if not is_backbone_group(path[0].key) or path[-1].key != "kernel":
            return None
        # A 2-D convolution is one matrix. Any other leading axis is a batch of matrices.
        reduction_axes = (0, 1, 2) if parameter.ndim == 4 else -2
        return optax.contrib.MuonDimensionNumbers(reduction_axes, output_axis=-1)

    return jax.tree.map_with_path(get_axes, params)


def _clip_gradients(max_norm: float) -> optax.GradientTransformation:
    """Clip the adversary's gradient and that of all other parameters to `max_norm`, separately.

    Otherwise a signer term would also change the learning rate of the rest of the network. Unlike
    `optax.clip_by_global_norm`, this multiplies by a scalar, which XLA fuses into the optimiser.
    """

    def clip_tree(gradients: Any) -> Any:
        scale = max_norm / jnp.maximum(optax.tree.norm(gradients), max_norm)
        return optax.tree.scale(scale, gradients)

    def clip_groups(gradients: Any, _: Any) -> Any:
        others = dict(gradients)
        adversary = {"adversary": others.pop("adversary")} if "adversary" in others else {}
        return clip_tree(others) | clip_tree(adversary)

    return optax.stateless(clip_groups)


def _scale_encoder_updates(factor: float) -> optax.GradientTransformation:
    """Multiply the updates of the parameter group `encoder`, if it trains, by `factor`."""

    def scale_groups(updates: Any, _: Any) -> Any:
        return {
            name: optax.tree.scale(factor, group) if name == "encoder" else group
            for name, group in updates.items()
        }

    return optax.stateless(scale_groups)


def make_optimizer(config: ConfigDict, steps: int) -> optax.GradientTransformation:
    """Return the optimiser of `config.optimizer`, scheduled over `steps` updates.

    As in PyTorch, weight decay applies to every parameter, and is L2 for Adam and decoupled for
    AdamW.
    """
    settings = config.optimizer
    schedule = make_schedule(config, steps)
    # A checkpoint has an entry for each link of the chain, so a link exists only if it is used.
    clipping = [_clip_gradients(settings.clip_norm)] if settings.clip_norm else []
    factor = settings.encoder_rate_factor
    scaling = [_scale_encoder_updates(factor)] if factor != 1 else []
    if settings.name == "adamw":
        adamw = optax.adamw(schedule, b2=settings.beta2, weight_decay=settings.weight_decay)
        return optax.chain(*clipping, adamw, *scaling)
    if settings.name == "muon":
        muon = optax.contrib.muon(
            schedule,
            weight_decay=settings.weight_decay,
            adam_weight_decay=settings.weight_decay,
            adam_b2=settings.beta2,
            consistent_rms=0.2,  # The RMS of AdamW's updates, so both use one learning rate.
            muon_weight_dimension_numbers=_select_muon_parameters,
        )
        return optax.chain(*clipping, muon, *scaling)
    return optax.chain(
        *clipping,
        optax.add_decayed_weights(settings.weight_decay),
        optax.adam(schedule, b2=settings.beta2),
        *scaling,
    )
