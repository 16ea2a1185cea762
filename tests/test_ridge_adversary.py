"""The closed-form signer adversary, against scikit-learn and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import Ridge

from sldisent.models.ridge_adversary import RidgeAdversary

rng = np.random.default_rng(0)
SIGNERS = np.arange(48) % 3
ONE_HOT = np.eye(3)[SIGNERS]
EMBEDDINGS = (rng.normal(size=(48, 5)) + ONE_HOT @ rng.normal(size=(3, 5))) * [1, 9, 1, 0.2, 3]
ADVERSARY = RidgeAdversary(signer_count=3)


def fit_adversary(embeddings, signers, adversary=ADVERSARY):
    variables = ADVERSARY.init(jax.random.key(0), EMBEDDINGS, SIGNERS)
    return adversary.apply(variables, embeddings, signers, mutable=True)[1]


def compute_variance(variables, embeddings, signers, adversary=ADVERSARY):
    return adversary.apply(variables, embeddings, signers, mutable=True)[0]


def compute_reference(embeddings, penalty):
    standardised = embeddings / embeddings.std(axis=0)
    predicted = Ridge(penalty * len(SIGNERS)).fit(standardised, ONE_HOT).predict(standardised)
    return (np.square(ONE_HOT - 1 / 3) - np.square(ONE_HOT - predicted)).sum(axis=1)


def test_explained_variance_matches_scikit_learn():
    actual = compute_variance(fit_adversary(EMBEDDINGS, SIGNERS), EMBEDDINGS, SIGNERS)
    np.testing.assert_allclose(actual, compute_reference(EMBEDDINGS, penalty=0.01), atol=2e-3)


def test_gradient_matches_finite_difference_of_refitted_probe():
    variables = fit_adversary(EMBEDDINGS, SIGNERS)
    gradient = jax.grad(lambda x: compute_variance(variables, x, SIGNERS).mean())(EMBEDDINGS)
    step = 1e-4 * gradient / np.linalg.norm(gradient)

    after, before = (compute_reference(EMBEDDINGS + x, penalty=0).mean() for x in (step, -step))

    assert np.vdot(gradient, step) == pytest.approx((after - before) / 2, rel=0.05)


def test_clips_of_unknown_signers_have_no_effect():
    embeddings = np.vstack([EMBEDDINGS, 50 + rng.normal(size=(4, 5))])
    signers = np.r_[SIGNERS, [-1] * 4]
    expected = compute_variance(fit_adversary(EMBEDDINGS, SIGNERS), EMBEDDINGS, SIGNERS)

    actual = compute_variance(fit_adversary(embeddings, signers), embeddings, signers)

    np.testing.assert_allclose(actual, np.r_[expected, [0] * 4], atol=1e-5)


def test_sharded_batch_matches_full_batch():
    adversary = RidgeAdversary(signer_count=3, axis_name="devices")

    def compute_shard(embeddings, signers):
        variables = fit_adversary(embeddings, signers, adversary)
        return compute_variance(variables, embeddings, signers, adversary)

    shards = jnp.reshape(EMBEDDINGS, (24, 2, 5)), SIGNERS.reshape(24, 2)
    actual = jax.vmap(compute_shard, axis_name="devices")(*shards)

    expected = compute_variance(fit_adversary(EMBEDDINGS, SIGNERS), EMBEDDINGS, SIGNERS)
    np.testing.assert_allclose(actual.ravel(), expected, atol=1e-5)
