"""Sign segmentation from keypoints, with a small dilated convolutional network.

`tools/train_segmenter.py` trains the weights. `segmenter.txt` has their credits and licence.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import scipy
from jaxtyping import Float

from sldisent.keypoints.files import Keypoints
from sldisent.segmentation.features import FEATURE_RATE, classify_by_height, compute_features

WEIGHTS_PATH = Path(__file__).with_name("segmenter.npz")
DILATIONS = (1, 2, 4, 8, 1, 2, 4, 1)
STRIDE = 2  # Feature samples in one step of the network.
STEP_SECONDS = STRIDE / FEATURE_RATE
_CHUNK_STEPS = 1500
_CONTEXT_STEPS = 48  # Covers the receptive field and the filters of the features.


class DecodingOptions(NamedTuple):
    """The minimum score of a boundary, and minimum durations in seconds."""

    min_boundary_score: float = 0.4
    min_sign_seconds: float = 0.32
    min_rest_seconds: float = 0.16


# A false "several signs" is worse than a missed one, so counting needs more evidence.
_COUNTING_OPTIONS = DecodingOptions(0.7, 0.48, 0.32)


def apply_network(weights: Mapping[str, Any], features: Any, xp: ModuleType = np) -> Any:
    """Return the logits (batch, steps, 2) of signing and of a boundary between adjacent signs.

    Args:
        weights: The arrays of `WEIGHTS_PATH`.
        features: (batch, `STRIDE` * steps, features), from `compute_features`.
        xp: `numpy`, or `jax.numpy` for training.
    """
    batch_size, sample_count, _ = features.shape
    step_count = sample_count // STRIDE
    hidden = features.reshape(batch_size, step_count, -1) @ weights["input"]
    hidden = xp.maximum(hidden + weights["input_bias"], 0)
    for layer, dilation in enumerate(DILATIONS):
        padded = xp.pad(hidden, ((0, 0), (dilation, dilation), (0, 0)))
        taps = xp.concatenate([padded[:, :step_count], hidden, padded[:, -step_count:]], axis=-1)
        hidden = hidden + xp.maximum(taps @ weights[f"kernel{layer}"] + weights[f"bias{layer}"], 0)
    return hidden @ weights["output"] + weights["output_bias"]


@functools.cache
def _load_weights() -> dict[str, np.ndarray]:
    with np.load(WEIGHTS_PATH) as archive:
        return {name: array.astype(np.float32) for name, array in archive.items()}


def compute_scores(
    read_keypoints: Callable[[range], Keypoints], times: Float[np.ndarray, " frames"]
) -> Float[np.ndarray, "steps 2"]:
    """Return the probabilities of signing and of a boundary for each `STEP_SECONDS` of `times`.

    `read_keypoints` returns the keypoints of a range of frames, two minutes at a time.
    """
    step_count = int((times[-1] - times[0]) / STEP_SECONDS) + 1
    chunks = []
    for start in range(0, step_count, _CHUNK_STEPS):
        stop = min(step_count, start + _CHUNK_STEPS)
        samples = np.arange(STRIDE * (start - _CONTEXT_STEPS), STRIDE * (stop + _CONTEXT_STEPS))
        sample_times = times[0] + samples / FEATURE_RATE
        first, last = np.searchsorted(times, sample_times[[0, -1]]).tolist()
        frames = range(max(0, first - 1), min(len(times), last + 1))
        features = compute_features(read_keypoints(frames), times[frames], sample_times)
        mirrored = np.roll(features, features.shape[1] // 2, axis=1)
        logits = apply_network(_load_weights(), np.stack([features, mirrored])).mean(axis=0)
        # Resting hands are rarely visible in the training clips, so rules decide clear cases.
        is_resting, is_signing = classify_by_height(features)
        logits[is_resting[::STRIDE], 0] = -np.inf
        logits[is_signing[::STRIDE], 0] = np.inf
        chunks.append(scipy.special.expit(logits[_CONTEXT_STEPS:-_CONTEXT_STEPS]))
    return np.concatenate(chunks)


def decode_scores(
    scores: Float[np.ndarray, "steps 2"], options: DecodingOptions
) -> list[tuple[float, float]]:
    """Return the start and end of each sign in `scores`, in seconds from the first step."""
    min_steps = round(options.min_sign_seconds / STEP_SECONDS)
    is_signing = scores[:, 0] > 0.5
    runs: list[list[int]] = []
    for start, stop in np.flatnonzero(np.diff(is_signing, prepend=0, append=0)).reshape(-1, 2):
        if runs and (start - runs[-1][1]) * STEP_SECONDS < options.min_rest_seconds:
            runs[-1][1] = stop
        else:
            runs.append([start, stop])
    intervals: list[tuple[float, float]] = []
    for start, stop in runs:
        if stop - start < min_steps:
            continue
        peaks = np.zeros(0, int)
        boundary_scores = scores[start:stop, 1]
        # A clip of one sign need not wait most of a second for the import of `scipy.signal`.
        if (boundary_scores[min_steps:-min_steps] >= options.min_boundary_score).any():
            peaks, _ = scipy.signal.find_peaks(
                boundary_scores, height=options.min_boundary_score, distance=min_steps + 1
            )
        peaks = peaks[(peaks >= min_steps) & (peaks < stop - start - min_steps)]
        edges = np.array([start, *(start + peaks + 0.5), stop]) * STEP_SECONDS
        intervals += itertools.pairwise(edges.tolist())
    return intervals


def find_signs(
    read_keypoints: Callable[[range], Keypoints], times: Float[np.ndarray, " frames"]
) -> list[tuple[float, float]]:
    """Return the start and end of each sign, in the seconds of `times`. See `compute_scores`."""
    intervals = decode_scores(compute_scores(read_keypoints, times), DecodingOptions())
    offset = float(times[0])
    return [(offset + start, offset + end) for start, end in intervals]


def count_signs(keypoints: Keypoints, times: Float[np.ndarray, " frames"]) -> int:
    """Return the number of clearly separate signs in `keypoints`, with timestamps `times`."""
    scores = compute_scores(lambda frames: keypoints[frames], np.asarray(times))
    signs = decode_scores(scores, _COUNTING_OPTIONS)
    return len(signs) or min(1, len(decode_scores(scores, DecodingOptions())))
