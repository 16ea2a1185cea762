"""Eq. 11 to 14 for each parameter group, against gradients of independently written terms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from sldisent.config.loading import load_config
from sldisent.modalities.frames import PosedFrames
from sldisent.models.adversary import SignerAdversary
from sldisent.models.network import build_network, initialise_variables
from sldisent.training.batches import Batch
from sldisent.training.losses.regularisers import compute_transport_cost
from sldisent.training.step import compute_batch_gradients

ALPHA = 0.6
FRAMES = np.random.default_rng(0).integers(256, size=(6, 3, 16, 16, 3), dtype=np.uint8)
LABELS = np.array([0, 0, 1, 1, 2, 1])
SIGNERS = np.array([0, 1, 2, 0, 1, 2])
PAIRED = np.array([True, True, False])


def build_config_and_network(**terms):
    settings = {f"loss.{name}": weight for name, weight in terms.items()}
    config = load_config(
        "bosphorus_shallow", settings | {"model.lstm_size": 8, "data.frames": 2, "data.size": 16}
    )
    return config, build_network(config, {"gloss": "abc"}, signer_count=3)


@pytest.fixture(scope="module")
def params():
    return initialise_variables(build_config_and_network(reversal=1)[1], seed=0)["params"]


@pytest.fixture(scope="module")
def term_gradients(params):
    """Gradients by loss term and parameter group, without reversal or `stop_gradient`."""
    network = build_config_and_network()[1]

    def compute_terms(params):
        outputs = network.apply({"params": params}, FRAMES)
        head = params["adversary"]

        def compute_signer_logits(embedding):
            centred = embedding - embedding.mean(axis=-1, keepdims=True)
            hidden = (
                centred / jnp.sqrt(centred.var(axis=-1, keepdims=True) + 1e-5) @ head["kernel0"]
                + head["bias0"]
            )
            return jnp.maximum(hidden, 0.2 * hidden) @ head["kernel1"] + head["bias1"]

        log_posterior = jax.nn.log_softmax(compute_signer_logits(outputs.spatial.mean(axis=1)))
        averaged = compute_signer_logits(outputs.spatial).mean(axis=1)
        states = outputs.temporal
        return {
            "gloss": -jax.nn.log_softmax(outputs.logits["gloss"])[np.arange(6), LABELS].mean(),
            "signer": -log_posterior[np.arange(6), SIGNERS].mean(),
            "kl": ((jnp.log(1 / 3) - log_posterior) / 3).sum(axis=1).mean(),
            "ot": compute_transport_cost(averaged[0:4:2], averaged[1:4:2], jnp.ones(2, bool), 0.1)[
                0
            ],
            "mse": jnp.square(states[::2] - states[1::2])[PAIRED].mean(),
        }

    compute_gradient = jax.jit(
        lambda weights: jax.grad(lambda p: ravel_pytree(compute_terms(p))[0] @ weights)(params)
    )
    names = sorted(["gloss", "signer", "kl", "ot", "mse"])
    return {
        name: {group: ravel_pytree(tree)[0] for group, tree in compute_gradient(row).items()}
        for name, row in zip(names, np.eye(5), strict=True)
    }


@pytest.mark.parametrize(
    "weights",
    [
        {"reversal": 1},
        {"reversal": 1, "kl": 0.7},
        {"kl": 0.7},
        {"ot": 1.3},
        {"mse": 5.0},
        {"reversal": 1, "kl": 0.7, "ot": 1.3, "mse": 5.0},
    ],
    ids="+".join,
)
def test_group_gradients_match_equations(params, term_gradients, weights):
    config, network = build_config_and_network(**weights)
    alpha = ALPHA * config.loss.reversal
    batch = jax.tree.map(
        lambda x: x[None],
        Batch(PosedFrames(FRAMES, None), {"gloss": LABELS}, SIGNERS, np.zeros(6, np.uint32)),
    )

    gradients, _, _ = jax.jit(
        lambda p: compute_batch_gradients(
            {"params": p}, batch, alpha, network=network, config=config
        )
    )(params)

    kl = config.loss.kl
    ot = config.loss.ot
    mse = config.loss.mse
    equations = {
        "encoder": {"gloss": 1, "signer": -alpha, "kl": kl, "ot": ot, "mse": mse},
        "lstm": {"gloss": 1, "mse": mse},
        "head0": {"gloss": 1},
        "adversary": {"signer": 0 if set(weights) == {"mse"} else 1},
    }
    assert set(gradients) == set(equations)
    for group, equation in equations.items():
        expected = sum(weight * term_gradients[term][group] for term, weight in equation.items())
        np.testing.assert_allclose(
            ravel_pytree(gradients[group])[0],
            expected,
            atol=1e-3 * np.abs(expected).max(),
            err_msg=group,
        )


def test_term_gradients_exceed_comparison_tolerance(term_gradients):
    for term, group in [
        ("kl", "adversary"),
        ("ot", "adversary"),
        ("mse", "lstm"),
        ("mse", "encoder"),
        ("ot", "encoder"),
    ]:
        reference = term_gradients["signer" if group == "adversary" else "gloss"][group]
        assert np.abs(term_gradients[term][group]).max() > 0.01 * np.abs(reference).max()


def test_lstm_adversary_has_three_layers_and_reverses_lstm_gradient():
    _, network = build_config_and_network(reversal=1, adversary_on="lstm")
    params = initialise_variables(network, seed=0)["params"]

    @jax.jit
    def compute_gradient(alpha):
        return jax.grad(
            lambda p: network.apply(
                {"params": p}, FRAMES, training=True, alpha=alpha
            ).signer.reversed.sum()
        )(params)

    direct = jax.jit(
        jax.grad(lambda p: network.apply({"params": p}, FRAMES, training=True).signer.direct.sum())
    )(params)
    assert params["adversary"]["kernel2"].shape == (256, 3)
    assert direct["lstm"]["kernel"].any()
    np.testing.assert_allclose(
        compute_gradient(0.5)["lstm"]["kernel"], -0.5 * direct["lstm"]["kernel"], atol=1e-5
    )


def test_adversary_is_invariant_to_embedding_scale(params):
    steps = np.random.default_rng(0).normal(size=(4, 3, 512))
    logits = [
        SignerAdversary(3, layer_count=2)
        .apply({"params": params["adversary"]}, x.mean(axis=1), x, ALPHA)
        .reversed
        for x in (steps, 1000 * steps)
    ]
    np.testing.assert_allclose(*logits, atol=1e-3)
