"""Measures of the signer information in embeddings."""

import warnings
from typing import Any

import numpy as np
from jaxtyping import Float, Shaped

type NameArray = Shaped[np.ndarray, " clips"]

_MIN_CLIPS_PER_FOLD = 2  # For each signer.


def probe_signers(
    embeddings: Float[np.ndarray, "clips size"], signers: NameArray, glosses: NameArray
) -> dict[str, Any] | None:
    """Return the balanced accuracy of a logistic regression from `embeddings` to `signers`.

    The two cross-validation folds have disjoint `glosses`. Chance is 1 / the number of signers.
    The result is None if fewer than two signers have `_MIN_CLIPS_PER_FOLD` clips in each fold.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.model_selection import PredefinedSplit, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    gloss_names, gloss_indices = np.unique(glosses, return_inverse=True)
    fold_indices = np.random.default_rng(0).permutation(len(gloss_names))[gloss_indices] % 2
    eligible_signers = [
        name
        for name in set(signers) - {""}
        if np.bincount(fold_indices[signers == name], minlength=2).min() >= _MIN_CLIPS_PER_FOLD
    ]
    if len(eligible_signers) < 2:
        return None
    is_eligible = np.isin(signers, eligible_signers)
    model = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced"))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        predicted = cross_val_predict(
            model,
            embeddings[is_eligible],
            signers[is_eligible],
            cv=PredefinedSplit(fold_indices[is_eligible]),
        )
    return {
        "accuracy": float(balanced_accuracy_score(signers[is_eligible], predicted)),
        "chance": 1 / len(eligible_signers),
        "signers": len(eligible_signers),
        "clips": int(is_eligible.sum()),
    }


def compute_pair_similarity(
    embeddings: Float[np.ndarray, "clips size"], signers: NameArray, glosses: NameArray
) -> dict[str, dict[str, float]]:
    """Return the mean cosine similarity and Euclidean distance for each type of clip pair."""
    from scipy.spatial.distance import pdist

    first, second = np.triu_indices(len(embeddings), 1)
    cosine = 1 - np.nan_to_num(pdist(embeddings, "cosine"))
    distance = pdist(embeddings)
    pair_masks: dict[str, np.ndarray] = {}
    for grouping, names in (("signer", signers), ("gloss", glosses)):
        is_known = (names[first] != "") & (names[second] != "")
        is_same = names[first] == names[second]
        pair_masks |= {
            f"same {grouping}": is_known & is_same,
            f"other {grouping}": is_known & ~is_same,
        }
    return {
        pair_type: {"cosine": float(cosine[mask].mean()), "distance": float(distance[mask].mean())}
        for pair_type, mask in pair_masks.items()
        if mask.any()
    }
