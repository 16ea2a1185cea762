"""The train step, as a pure function whose result does not depend on the device count."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Int
from ml_collections import ConfigDict

from sldisent.models.layers import NORM_MOMENTUM
from sldisent.models.network import Network
from sldisent.models.ridge_adversary import RIDGE_COLLECTION
from sldisent.models.variables import Variables
from sldisent.ops.kernels import set_matmul_precision
from sldisent.ops.reversal import compute_reversal_weight
from sldisent.training.batches import Batch
from sldisent.training.losses.objective import Targets, compute_objective, make_targets
from sldisent.training.optimizer import make_optimizer, make_schedule

type Metrics = dict[str, Array]


class TrainState(NamedTuple):
    """The mutable state of training. `step` is the number of completed updates."""

    step: Int[Array, ""]
    variables: Variables
    optimizer: Any


def create_train_state(variables: Variables, config: ConfigDict, steps: int) -> TrainState:
    """Return the state at step 0, with `variables` and the optimiser that `config` selects."""
    optimizer_state = jax.jit(make_optimizer(config, steps).init)(variables["params"])
    return TrainState(jnp.zeros((), jnp.int32), variables, optimizer_state)


def compute_batch_gradients(
    variables: Variables,
    batch: Batch,
    alpha: Array,
    ramp: Array | float = 1.0,
    *,
    network: Network,
    config: ConfigDict,
) -> tuple[Any, Variables, Metrics]:
    """Return the gradients of the global batch's loss, the running statistics and the metrics.

    Args:
        variables: The parameters and running statistics.
        batch: Each leaf starts with two axes: the `config.train.accumulate` microbatches, and
            this device's clips in each.
        alpha: The weight of the gradient reversal.
        ramp: A multiplier for the weights of the regularisers.
        network: If its `axis_name` is set, the loss spans the devices of that axis.
        config: The run's config.
    """
    axis_name = network.axis_name

    def gather_from_devices(tree: Any, axis: int) -> Any:
        return lax.all_gather(tree, axis_name, axis=axis, tiled=True) if axis_name else tree

    microbatch_count = len(batch.signers)
    labels, signers = jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:]), gather_from_devices((batch.labels, batch.signers), 1)
    )
    targets = jax.tree.map(
        lambda x: x.reshape(microbatch_count, -1, *x.shape[1:]), make_targets(labels, signers)
    )

    def compute_loss(
        params: Any, batch_stats: Variables, microbatch: Batch, targets: Targets
    ) -> tuple[Array, Any]:
        outputs, updated = network.apply(
            {**batch_stats, "params": params},
            microbatch.inputs,
            training=True,
            alpha=alpha,
            keys=jax.vmap(jax.random.key)(microbatch.noise),
            signers=microbatch.signers,
            mutable=["batch_stats", RIDGE_COLLECTION],
        )
        # Every device computes the loss of the full microbatch, so pairs may span devices.
        total, metrics = compute_objective(gather_from_devices(outputs, 0), targets, config, ramp)
        return total, (updated, metrics)

    def accumulate_microbatch(
        carry: tuple[Any, Variables], microbatch: tuple
    ) -> tuple[tuple[Any, Variables], Metrics]:
        gradient_sum, batch_stats = carry
        gradients, (batch_stats, metrics) = jax.grad(compute_loss, has_aux=True)(
            variables["params"], batch_stats, *microbatch
        )
        return (optax.tree.add(gradient_sum, gradients), batch_stats), metrics

    batch_stats = {name: value for name, value in variables.items() if name != "params"}
    initial_carry = (optax.tree.zeros_like(variables["params"]), batch_stats)
    (gradients, batch_stats), metrics = lax.scan(
        accumulate_microbatch, initial_carry, (batch, targets), unroll=microbatch_count == 1
    )
    if axis_name:  # The gather's transpose has summed one copy of the loss for each device.
        gradients = lax.pmean(gradients, axis_name)
    return gradients, batch_stats, jax.tree.map(jnp.sum, metrics)


def train_step(
    state: TrainState, batch: Batch, *, network: Network, config: ConfigDict, steps: int
) -> tuple[TrainState, Metrics]:
    """Apply one optimiser update to `state`, and return the new state and the metrics.

    `steps` is the total number of updates, which the schedules depend on. `batch`, `network` and
    `config` are as in `compute_batch_gradients`.
    """
    start_fraction = config.loss.terms_from
    schedule_value = compute_reversal_weight(
        jnp.maximum(0, state.step / steps - start_fraction) / (1 - start_fraction)
    )
    alpha = config.loss.reversal * schedule_value
    ramp = schedule_value if start_fraction else 1.0
    with set_matmul_precision(network.dtype):
        gradients, batch_stats, metrics = compute_batch_gradients(
            state.variables, batch, alpha, ramp, network=network, config=config
        )
    batch_stats = _debias_batch_stats(batch_stats, state.variables, state.step + 1, config)
    params = state.variables["params"]
    updates, optimizer_state = make_optimizer(config, steps).update(
        gradients, state.optimizer, params
    )
    variables = {**batch_stats, "params": optax.apply_updates(params, updates)}
    metrics |= {
        "alpha": alpha,
        "learning_rate": jnp.asarray(make_schedule(config, steps)(state.step)),
    }
    return TrainState(state.step + 1, variables, optimizer_state), metrics


def recompute_batch_stats(
    params: Any,
    batch_stats: Variables,
    batch: Batch,
    batch_index: Int[Array, ""],
    *,
    network: Network,
    config: ConfigDict,
) -> Variables:
    """Add `batch` to `batch_stats`, the running averages of `batch_index` earlier batches.

    `params` are not updated.
    """

    def accumulate_microbatch(batch_stats: Variables, microbatch: Batch) -> tuple[Any, None]:
        _, updated = network.apply(
            {**batch_stats, "params": params},
            microbatch.inputs,
            training=True,
            keys=jax.vmap(jax.random.key)(microbatch.noise),
            mutable=["batch_stats"],
        )
        return updated, None

    with set_matmul_precision(network.dtype):
        updated, _ = lax.scan(
            accumulate_microbatch, batch_stats, batch, unroll=len(batch.signers) == 1
        )
    return _debias_batch_stats(updated, batch_stats, batch_index + 1, config)


def _debias_batch_stats(
    updated: Variables, previous: Variables, batch_count: Array, config: ConfigDict
) -> Variables:
    """Apply Adam's bias correction to `updated`, so the initial statistics have zero weight."""
    weight = 1 - NORM_MOMENTUM ** (config.train.accumulate * batch_count)
    if "batch_stats" not in updated:
        return updated
    debiased = optax.incremental_update(updated["batch_stats"], previous["batch_stats"], 1 / weight)
    return updated | {"batch_stats": debiased}
