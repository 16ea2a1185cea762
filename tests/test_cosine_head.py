"""The skeleton backbone's head: its logits, and its initialisation from embeddings."""

import numpy as np
import pytest
from conftest import SKELETON
from scipy.spatial.distance import cdist
from scipy.stats import zscore
from sklearn.preprocessing import normalize

import sldisent
from sldisent.models.backbones.base import Mode
from sldisent.models.backbones.cosine import CosineHead
from sldisent.runs.checkpoints import Checkpoints
from sldisent.training.plan import plan_run
from sldisent.training.start import load_initial_state


@pytest.mark.parametrize("centre_count", [1, 3])
def test_logit_is_log_mean_exp_of_scaled_centre_cosines(centre_count):
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(5, 6))
    centres = rng.normal(size=(centre_count, 4, 6))
    cosines = np.array([1 - cdist(embeddings, directions, "cosine") for directions in centres])
    expected = np.log(np.exp(8 * cosines).mean(axis=0))
    variables = {
        "params": {"directions": centres.reshape(1, -1, 6)},
        "batch_stats": {"BatchNorm_0": {"mean": np.zeros(6), "var": np.ones(6)}},
    }
    head = CosineHead(1, 4, centre_count, 8.0, Mode(False, np.float32, None, False))

    actual = head.apply(variables, embeddings)

    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_imprinted_directions_match_class_means(is_frozen, skeleton_run, store, tmp_path):
    overrides = SKELETON | {"model.weights": str(skeleton_run), "model.freeze": is_frozen}
    run, _ = plan_run("finetune", overrides, store, tmp_path)
    embeddings = sldisent.embed(skeleton_run, store.path, split="train").temporal
    # The head adds 1e-5 to the variance.
    standardised = zscore(embeddings) * (1 + 1e-5 / embeddings.var(axis=0)) ** -0.5
    second_member = normalize(np.split(np.nan_to_num(standardised), 2, axis=1)[1])

    parameters = load_initial_state(run, Checkpoints(tmp_path), 0).variables["params"]

    for name, head in (("head0", "gloss"), ("head1", "movement")):
        expected = [
            second_member[[label in entry.labels[head] for entry in store.split("train")]].mean(0)
            for label in run.vocabularies[head]
        ]
        actual = parameters[name]["directions"][1]
        np.testing.assert_allclose(normalize(actual), normalize(expected), atol=1e-3)
