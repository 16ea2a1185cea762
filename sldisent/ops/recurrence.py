"""The LSTM recurrence, with the gradient of its kernel as one matrix product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

_UNROLLED_STEPS = 16


def scan_lstm(
    projected_inputs: Float[Array, "time batch 4*hidden"], kernel: Float[Array, "hidden 4*hidden"]
) -> Float[Array, "time batch hidden"]:
    """`lstm` without its custom VJP. Autodiff accumulates the gradient of `kernel` at each step."""

    def apply_cell(
        state: tuple[Array, Array], projected_input: Array
    ) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = state
        gates = projected_input + jnp.dot(
            hidden.astype(kernel.dtype), kernel, preferred_element_type=jnp.float32
        )
        input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, axis=-1)
        cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
        hidden = jax.nn.sigmoid(output_gate) * jnp.tanh(cell)
        return (hidden, cell), hidden

    zeros = jnp.zeros((projected_inputs.shape[1], len(kernel)))
    # On an accelerator, a cell is too short to hide the overhead of a loop iteration.
    unroll = 1 if jax.default_backend() == "cpu" else _UNROLLED_STEPS
    return lax.scan(apply_cell, (zeros, zeros), projected_inputs, unroll=unroll)[1]


@jax.custom_vjp
def run_lstm(
    projected_inputs: Float[Array, "time batch 4*hidden"], kernel: Float[Array, "hidden 4*hidden"]
) -> Float[Array, "time batch hidden"]:
    """Return the float32 hidden states of an LSTM whose initial state is zero.

    Args:
        projected_inputs: The input projection plus the bias, for all time steps. The gates are
            in PyTorch's order: i, f, g, o.
        kernel: The recurrent weights.
    """
    return scan_lstm(projected_inputs, kernel)


def _run_lstm_forward(
    projected_inputs: Array, kernel: Array
) -> tuple[Array, tuple[Array, Callable]]:
    states, vjp_function = jax.vjp(
        lambda projected_inputs: scan_lstm(projected_inputs, kernel), projected_inputs
    )
    return states, (states.astype(kernel.dtype), vjp_function)


def _run_lstm_backward(residuals: tuple[Array, Callable], cotangent: Array) -> tuple[Array, Array]:
    states, vjp_function = residuals
    # The projected inputs are added to the gates, so both have the same cotangent.
    (gate_cotangents,) = vjp_function(cotangent)
    return gate_cotangents, jnp.einsum(
        "tbh,tbg->hg", states[:-1], gate_cotangents[1:].astype(states.dtype)
    )


run_lstm.defvjp(_run_lstm_forward, _run_lstm_backward)
