import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from sldisent.training.losses.asymmetric import compute_asymmetric_loss
from sldisent.training.losses.objective import compute_cross_entropy, make_targets
from sldisent.training.losses.regularisers import compute_kl_from_uniform, compute_transport_cost

compute_cost_and_gradient = jax.jit(jax.value_and_grad(compute_transport_cost, has_aux=True))


def compute_exact_cost(x, y):
    return ot.emd2([], [], cdist(x, y))


def test_kl_from_uniform_matches_scipy():
    logits = np.random.default_rng(0).normal(size=(4, 6)) * 3
    expected = scipy.stats.entropy(
        np.full((4, 6), 1 / 6), scipy.special.softmax(logits, axis=1), axis=1
    )
    np.testing.assert_allclose(compute_kl_from_uniform(logits), expected, rtol=1e-5)


def test_smoothed_cross_entropy_matches_formula():
    logits = np.random.default_rng(0).normal(size=(3, 5))
    labels = np.array([0, 4, 2])
    log_p = scipy.special.log_softmax(logits, axis=1)
    expected = -0.8 * log_p[range(3), labels] - 0.2 * log_p.mean(axis=1)
    np.testing.assert_allclose(compute_cross_entropy(logits, labels, 0.2), expected, rtol=1e-5)


@given(seed=st.integers(0, 1000), valid=st.lists(st.booleans(), min_size=6, max_size=6).filter(any))
def test_transport_cost_is_within_entropy_bound_of_exact_cost(seed, valid):
    x, y = np.random.default_rng(seed).normal(size=(2, 6, 4))
    valid = np.array(valid)
    epsilon = 0.05

    (cost, _), gradient = compute_cost_and_gradient(x, y, valid, epsilon)

    exact = compute_exact_cost(x[valid], y[valid])
    assert exact - 5e-3 <= cost <= exact + epsilon * np.log(valid.sum()) + 5e-3
    assert np.isfinite(gradient).all()
    assert not gradient[~valid].any()


def test_transport_gradient_matches_finite_differences_of_pot():
    x, y, direction = np.random.default_rng(1).normal(size=(3, 5, 3))

    def compute_entropic_cost(x):
        plan = ot.sinkhorn([], [], cdist(x, y), 0.3, stopThr=1e-13, numItermax=10**5)
        return (plan * cdist(x, y)).sum() + 0.3 * scipy.special.rel_entr(plan, 1 / 25).sum()

    (cost, converged), gradient = compute_cost_and_gradient(x, y, np.ones(5, bool), 0.3)

    expected_derivative = (
        compute_entropic_cost(x + 1e-4 * direction) - compute_entropic_cost(x - 1e-4 * direction)
    ) / 2e-4
    assert converged
    assert cost == pytest.approx(compute_entropic_cost(x), abs=1e-3)
    assert (gradient * direction).sum() == pytest.approx(expected_derivative, abs=2e-3)


def test_transport_cost_of_coincident_points_equals_entropy_term():
    x = 5 * np.random.default_rng(0).normal(size=(6, 4))
    (cost, _), gradient = compute_cost_and_gradient(x, x, np.ones(6, bool), 0.05)
    assert cost == pytest.approx(0.05 * np.log(6), abs=1e-3)
    assert np.abs(gradient).max() < 1e-3


def test_transport_cost_without_valid_pairs_is_zero():
    x, y = np.random.default_rng(0).normal(size=(2, 6, 4))
    (cost, _), gradient = compute_cost_and_gradient(x, y, np.zeros(6, bool), 0.05)
    assert cost == 0
    np.testing.assert_array_equal(gradient, 0)


def test_pairs_require_equal_known_labels_and_distinct_known_signers():
    labels = jnp.array([1, 1, 1, 1, 1, 2, -1, -1, 3, 3, 0, 0])
    signers = jnp.array([0, 1, 2, 2, 0, 1, 0, 1, -1, 1, 3, 0])
    targets = make_targets({"gloss": labels}, signers)
    np.testing.assert_allclose(targets.pair_weights[::2], [0.5, 0, 0, 0, 0, 0.5])
    np.testing.assert_allclose(targets.label_weights["gloss"], (labels >= 0) / 10)


@pytest.mark.parametrize(("negative", "positive", "margin"), [(4, 1, 0.05), (0, 0, 0), (2, 0, 0.2)])
def test_asymmetric_loss_matches_formula_with_detached_weights(negative, positive, margin):
    logits = np.linspace(-6, 6, 24).reshape(4, 6)
    labels = np.arange(24).reshape(4, 6) % 5 == 0
    settings = {"gamma_negative": negative, "gamma_positive": positive, "margin": margin}

    loss, vjp_function = jax.vjp(lambda x: compute_asymmetric_loss(x, labels, **settings), logits)

    p = scipy.special.expit(logits)
    q = np.maximum(p - margin, 0)
    terms = np.where(labels, (1 - p) ** positive * np.log(p), q**negative * np.log(1 - q))
    expected_gradient = np.where(
        labels, -((1 - p) ** (positive + 1)), q**negative * p * (1 - p) / (1 - q)
    )
    np.testing.assert_allclose(loss, -terms.sum(axis=1), rtol=1e-4)
    np.testing.assert_allclose(vjp_function(jnp.ones(4))[0], expected_gradient, atol=1e-5)
    compute_gradient = jax.grad(
        lambda x: compute_asymmetric_loss(x, np.array([0, 1, 0, 1]), **settings)
    )
    assert np.isfinite(compute_gradient(jnp.array([200.0, 200, -200, -200]))).all()
