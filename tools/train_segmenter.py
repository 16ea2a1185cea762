"""Train the segmenter's weights on recordings assembled from the training signers' clips.

    python tools/train_segmenter.py wlasl100/manifest.csv wlasl2000/manifest.csv

The joins vary from one recording to the next, so that the network cannot rely on one assembler.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from assemble_recordings import (
    ARMS,
    FPS,
    SHOULDER_WIDTH,
    SourceClip,
    Style,
    assemble_recording,
    load_clips,
)
from scipy import ndimage

from sldisent.keypoints.wholebody import HANDS, WRISTS
from sldisent.segmentation.features import compute_features
from sldisent.segmentation.segmenter import DILATIONS, STRIDE, WEIGHTS_PATH, apply_network

CHANNEL_COUNT = 48
BATCH_SIZE = 12
WINDOW_SAMPLES = 320
PADDING_SAMPLES = 16
MAX_TRANSITION_SAMPLES = 16  # A longer interval between two signs is a rest.
BOUNDARY_DEVIATION = 2.5  # In samples.
BOUNDARY_WEIGHT = 3


def sample_style(rng: np.random.Generator) -> Style:
    shortest_transition = rng.integers(2, 9)
    return Style(
        rest_probability=rng.choice([0, 0.4, 1], p=[0.6, 0.15, 0.25]),
        rest_frames=(0, rng.choice([0, 15, 50])),
        transition_frames=(shortest_transition, shortest_transition + rng.integers(5)),
        fidget_probability=rng.choice([0, 0.6]),
        is_eased=rng.random() < 0.5,
        transition_noise=rng.choice([0, 0.003, 0.006, 0.012]),
        confidence_mode=rng.choice(["linear", "minimum", "nearest"]),
        cut_depth=rng.uniform(0.4, 1.35) if rng.random() < 0.6 else None,
        cut_at_detection=rng.random() < 0.1,
        cut_fraction=rng.uniform(0, 0.22) if rng.random() < 0.5 else 0,
    )


def augment_keypoints(keypoints: np.ndarray, rng: np.random.Generator) -> None:
    """Vary the proportions, jitter and missing hands of `keypoints` in place."""
    keypoints[..., 1] *= rng.uniform(0.85, 1.15)
    keypoints[..., 0] += rng.normal(0, 0.05) * keypoints[..., 1]
    deviation = SHOULDER_WIDTH * rng.choice([0, 0, 0.004, 0.01])
    missing_fraction = rng.choice([0, 0.1, 0.3, 1], p=[0.7, 0.15, 0.1, 0.05])
    has_confident_wrists = rng.random() < 0.2  # Some extractors report occluded wrists.
    for arm, hand, wrist in zip(ARMS, HANDS, WRISTS, strict=True):
        keypoints[:, arm, :2] += rng.normal(0, 0.05 * SHOULDER_WIDTH, 2).astype(np.float32)
        if deviation:
            noise = rng.standard_normal((len(keypoints), len(arm), 2), np.float32)
            keypoints[:, arm, :2] += deviation * noise
        noise = ndimage.uniform_filter1d(rng.random(len(keypoints)), 4)
        keypoints[noise < np.quantile(noise, missing_fraction), hand] = 0
        if has_confident_wrists:
            keypoints[:, wrist, 2] = keypoints[:, wrist, 2] > 0


def create_example(clips: list[SourceClip], rng: np.random.Generator) -> np.ndarray:
    """Return one recording's features, followed by two columns of targets."""
    clip_count = rng.choice([1, 16], p=[0.4, 0.6])
    selected = [clips[index] for index in rng.integers(len(clips), size=clip_count)]
    keypoints, signs = assemble_recording(selected, sample_style(rng), rng)
    augment_keypoints(keypoints, rng)
    slowdown = np.exp(rng.uniform(-0.4, 0.25))
    times = slowdown * np.arange(len(keypoints)) / FPS
    frame_step = rng.choice([1, 2, 3], p=[0.75, 0.2, 0.05])
    samples = np.arange(-PADDING_SAMPLES, slowdown * len(keypoints) + PADDING_SAMPLES)
    features = compute_features(keypoints[::frame_step], times[::frame_step], samples / FPS)

    targets = np.zeros((len(samples), 2))
    signs = slowdown * signs
    for start, stop in signs:
        targets[(samples >= start) & (samples < stop), 0] = 1
    for stop, start in zip(signs[:-1, 1], signs[1:, 0], strict=True):
        if start - stop <= MAX_TRANSITION_SAMPLES:
            targets[(samples >= stop) & (samples < start), 0] = 1
            distances = (samples - (start + stop - 1) / 2) / BOUNDARY_DEVIATION
            targets[:, 1] = np.maximum(targets[:, 1], np.exp(-(distances**2) / 2))
    return np.hstack([features, targets]).astype(np.float16)


def initialise_weights(feature_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    input_size = STRIDE * feature_count
    weights = {
        "input": rng.normal(0, input_size**-0.5, (input_size, CHANNEL_COUNT)),
        "input_bias": np.zeros(CHANNEL_COUNT),
        "output": np.zeros((CHANNEL_COUNT, 2)),
        "output_bias": np.array([0.0, -2.0]),
    }
    for layer in range(len(DILATIONS)):
        weights[f"kernel{layer}"] = rng.normal(0, 0.04, (3 * CHANNEL_COUNT, CHANNEL_COUNT))
        weights[f"bias{layer}"] = np.zeros(CHANNEL_COUNT)
    return {name: array.astype(np.float32) for name, array in weights.items()}


def train_weights(data: np.ndarray, step_count: int, rng: np.random.Generator) -> dict:
    """Return weights fitted to random windows of `data`, the concatenated examples."""
    schedule = optax.warmup_cosine_decay_schedule(0, 4e-3, step_count // 20, step_count)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.1))

    def compute_loss(weights: dict, batch: jax.Array) -> jax.Array:
        features = batch[..., :-2].astype(jnp.float32)
        mirrored = jnp.roll(features[::2], features.shape[-1] // 2, axis=-1)
        logits = apply_network(weights, features.at[::2].set(mirrored), jnp)
        targets = batch[..., -2:].astype(jnp.float32).reshape(BATCH_SIZE, -1, STRIDE, 2).mean(2)
        losses = optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=(0, 1))
        return losses[0] + BOUNDARY_WEIGHT * losses[1]

    @jax.jit
    def update_weights(weights: dict, state: optax.OptState, batch: jax.Array) -> tuple:
        loss, gradients = jax.value_and_grad(compute_loss)(weights, batch)
        updates, state = optimizer.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state, loss

    weights = initialise_weights(data.shape[1] - 2, rng)
    state = optimizer.init(weights)
    losses = []
    for step in range(1, step_count + 1):
        starts = rng.integers(len(data) - WINDOW_SAMPLES, size=(BATCH_SIZE, 1))
        batch = data[starts + np.arange(WINDOW_SAMPLES)]
        weights, state, loss = update_weights(weights, state, batch)
        losses.append(float(loss))
        if step % 1000 == 0:
            print(f"step {step}: loss {np.mean(losses[-1000:]):.4f}", flush=True)
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifests", type=Path, nargs="+")
    parser.add_argument("--recordings", type=int, default=4000)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--out", type=Path, default=WEIGHTS_PATH)
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    examples = []
    for manifest in arguments.manifests:
        signers = list(load_clips(manifest, "train").values())
        frequencies = np.array([len(clips) for clips in signers]) ** 0.8
        count = arguments.recordings // len(arguments.manifests)
        indices = rng.choice(len(signers), count, p=frequencies / frequencies.sum())
        examples += [create_example(signers[index], rng) for index in indices]
    weights = train_weights(np.concatenate(examples), arguments.steps, rng)
    np.savez(arguments.out, **{name: np.asarray(x, np.float16) for name, x in weights.items()})


if __name__ == "__main__":
    main()
