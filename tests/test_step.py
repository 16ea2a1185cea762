import re
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import optax
import pytest
from conftest import LSTM_SETTINGS
from jax.flatten_util import ravel_pytree

from sldisent.config.loading import load_config
from sldisent.config.settings import TERMS
from sldisent.data.views import View
from sldisent.modalities.frames import PosedFrames
from sldisent.modalities.window import TrainingWindow, Window
from sldisent.models.backbones import build_backbone
from sldisent.models.network import (
    build_network,
    get_variable_shapes,
    initialise_variables,
)
from sldisent.ops.hardware import resolve_precision
from sldisent.training.batches import Batch, Block, Records
from sldisent.training.devices import DeviceGroup
from sldisent.training.optimizer import make_optimizer, make_schedule
from sldisent.training.runner import TrainStepRunner
from sldisent.training.step import create_train_state, train_step

rng = np.random.default_rng(0)
BATCH = Batch(
    inputs=PosedFrames(
        rng.integers(256, size=(8, 2, 32, 32, 3), dtype=np.uint8),
        rng.choice(np.float32([-1, 0.2, 2, np.nan]), size=(8, 2, 2, 22, 2)),
    ),
    labels={"gloss": np.array([0, 0, 1, 1, -1, -1, 2, 2], np.int32)},
    signers=np.array([0, 1, 2, 0, 1, -1, 1, 2], np.int32),
    noise=np.arange(8, dtype=np.uint32),
)


class Update(NamedTuple):
    metrics: dict[str, float]
    gradient: dict  # Adam's first moment, which is proportional to the gradient.
    variables: dict
    delta: dict  # The variables after the update minus those before.
    device_count: int


def run_update(name, devices=1, terms_from=0.0, **settings):
    """Run step 3 of 10 of config `name` on `BATCH`. `settings` are keys of `config.train`."""
    overrides = {
        **(LSTM_SETTINGS if name.startswith("shallow") else {"optimizer.name": "adamw"}),
        "model.weights": "",
        "model.lstm_size": 8,
        "data.frames": 2,
        "data.size": 32,
        "train.batch_size": 8,
        "optimizer.clip_norm": 0,
        "train.precision": "float32",
        "loss.terms_from": terms_from,
    }
    overrides |= {f"loss.{term}": 1 for term in TERMS if term in name}
    config = load_config(
        name, overrides | {f"train.{key}": value for key, value in settings.items()}
    )
    network = build_network(config, {"gloss": "abc"}, 3, build_backbone(config, View("cues", 32)))
    state = create_train_state(initialise_variables(network, seed=0), config, steps=10)._replace(
        step=np.int32(3)
    )
    before = jax.tree.map(np.array, state.variables)
    group = DeviceGroup(config, jax.devices("cpu")[:devices])
    step_runner = TrainStepRunner(state, network, config, 10, group)
    (positions,) = group.split_batches(np.arange(8)[None])
    *records, noise = jax.tree.map(lambda x: x[positions], BATCH)
    block = Block(
        group.shard_tree(Records(*records)),
        None,
        group.shard_tree(noise[:, None]),
        *group.replicate_tree((np.int32(3), np.int32(4))),
    )
    (metrics,) = step_runner.run_steps(iter([(range(3, 4), block)]), 4)
    del metrics["seconds"], metrics["input_seconds"]
    state = step_runner.fetch_state()
    assert state.step == 4
    return Update(
        metrics,
        optax.tree.get(state.optimizer, "mu"),
        state.variables,
        jax.tree.map(np.subtract, state.variables, before),
        len(group.devices),
    )


def compute_relative_error(actual, expected):
    actual = ravel_pytree(actual)[0]
    expected = ravel_pytree(expected)[0]
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("backbone", "accumulate"),
    [pytest.param("resnet18", 1, marks=pytest.mark.slow), ("shallow", 2)],
)
def test_pmap_update_matches_single_device(backbone, accumulate):
    name = f"{backbone}:reversal+kl+ot+mse"
    expected = run_update(name, 1, accumulate=accumulate)
    actual = run_update(name, 4, accumulate=accumulate)

    assert actual.device_count == 4
    assert expected.metrics["alpha"] == pytest.approx(np.tanh(5 * 0.3))
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-4)
    for group in expected.gradient:
        # Rounding can flip the sign of a ReLU's input, which perturbs a ResNet's gradient.
        tolerance = 1e-2 if backbone == "resnet18" else 1e-4
        assert compute_relative_error(actual.gradient[group], expected.gradient[group]) < tolerance
    for collection in expected.delta:
        # Adam's first step is the gradient's sign, which rounding flips where the gradient is tiny.
        tolerance = 0.15 if collection == "params" and backbone == "resnet18" else 1e-2
        assert (
            compute_relative_error(actual.delta[collection], expected.delta[collection]) < tolerance
        )


def test_accumulated_gradient_matches_full_batch_with_uneven_masks():
    expected = run_update("bosphorus_shallow:reversal+kl+mse")  # It has no BatchNorm.
    actual = run_update("bosphorus_shallow:reversal+kl+mse", accumulate=4)
    assert actual.metrics == pytest.approx(expected.metrics, rel=1e-4)
    assert compute_relative_error(actual.gradient, expected.gradient) < 1e-4


def test_regularisers_ramp_up_after_terms_from():
    metrics = run_update("shallow:reversal+kl+mse", terms_from=0.2).metrics
    ramp = np.tanh(5 * (0.3 - 0.2) / 0.8)
    pose_loss = load_config("shallow").loss.pose * metrics["loss/pose"]
    base_loss = metrics["loss/head/gloss"] + metrics["loss/signer"] + pose_loss
    assert metrics["alpha"] == pytest.approx(ramp)
    assert metrics["loss"] == pytest.approx(
        base_loss + ramp * (metrics["loss/kl"] + metrics["loss/mse"])
    )


def test_bfloat16_is_close_to_float32_and_keeps_float32_weights():
    expected = run_update("shallow")
    actual = run_update("shallow", 3, precision="bfloat16")
    assert actual.device_count == 2
    assert actual.metrics["loss"] == pytest.approx(expected.metrics["loss"], rel=2e-2)
    assert 1e-4 < compute_relative_error(actual.gradient, expected.gradient) < 0.2
    assert {leaf.dtype for leaf in jax.tree.leaves(actual.variables)} == {np.dtype("float32")}


@pytest.mark.parametrize(("fast", "on_cpu"), [(False, "float32"), (True, "bfloat16")])
def test_auto_precision_is_bfloat16_on_devices_with_native_support(monkeypatch, fast, on_cpu):
    monkeypatch.setattr("sldisent.ops.hardware.has_fast_bfloat16", lambda: fast)
    cpu, tpu = (SimpleNamespace(platform=name) for name in ("cpu", "tpu"))
    gpus = [SimpleNamespace(platform="gpu", compute_capability=x) for x in ("7.5", "8.0", "12.0")]
    actual = [resolve_precision("auto", device) for device in (cpu, tpu, *gpus)]
    assert actual == [on_cpu, "bfloat16", "float32", "bfloat16", "bfloat16"]
    assert resolve_precision("float32", tpu) == "float32"


def test_adversary_gradient_is_clipped_separately():
    gradients = {"encoder": np.array([3.0]), "head0": np.array([4.0]), "adversary": np.array([9.0])}
    config = load_config("shallow", {"optimizer.name": "adamw", "optimizer.clip_norm": 2.5})
    optimizer = make_optimizer(config, 10)
    _, state = optimizer.update(gradients, optimizer.init(gradients), gradients)
    actual = {name: float(10 * moment[0]) for name, moment in state[1][0].mu.items()}
    assert actual == pytest.approx({"encoder": 1.5, "head0": 2, "adversary": 2.5}, rel=1e-5)


def test_warm_up_is_linear():
    settings = load_config("bosphorus_shallow", {"optimizer.warmup": 0.4})
    rates = [float(make_schedule(settings, 10)(step)) for step in range(6)]
    assert rates == pytest.approx([1.25e-5, 2.5e-5, 3.75e-5, 5e-5, 5e-5, 5e-5])


@pytest.mark.parametrize(
    ("name", "schedule"),
    [("adam", "constant"), ("adamw", "cyclical"), ("adamw", "cosine"), ("adam", "cosine_by_epoch")],
)
def test_optimizers_and_schedules_match_pytorch(name, schedule):
    torch = pytest.importorskip("torch")
    values = {
        "name": name,
        "schedule": schedule,
        "learning_rate": 0.1,
        "min_learning_rate": 0.01,
        "cycle_steps": 6,
        "weight_decay": 0.3,
        "beta2": 0.9,
    }
    settings = load_config(
        "bosphorus_shallow",
        {f"optimizer.{key}": value for key, value in values.items()} | {"train.epochs": 5},
    )
    weights = np.linspace(-1, 2, 5, dtype=np.float32)
    torch_weights = torch.tensor(weights, requires_grad=True)
    torch_optimizer = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}[name](
        [torch_weights], 0.1, betas=(0.9, 0.9), weight_decay=0.3
    )
    schedulers = torch.optim.lr_scheduler
    scheduler = {
        "constant": lambda: schedulers.ConstantLR(torch_optimizer, 1.0),
        "cyclical": lambda: schedulers.CyclicLR(
            torch_optimizer, 0.01, 0.1, 3, cycle_momentum=False
        ),
        "cosine": lambda: schedulers.CosineAnnealingLR(torch_optimizer, 10, 0.01),
        "cosine_by_epoch": lambda: schedulers.CosineAnnealingLR(torch_optimizer, 5, 0.01),
    }[schedule]()
    optimizer = make_optimizer(settings, 10)
    state = optimizer.init(weights)

    for step in range(10):
        updates, state = optimizer.update(np.cos(weights), state, weights)
        weights = weights + updates
        torch_weights.grad = torch_weights.detach().cos()
        torch_optimizer.step()
        if step % 2 or schedule != "cosine_by_epoch":
            scheduler.step()

    np.testing.assert_allclose(weights, torch_weights.detach(), atol=1e-4)


@pytest.mark.parametrize("name", ["shallow", "resnet18", "skeleton", "vknet:small"])
def test_train_step_lowers_for_accelerators_without_cpu_rewrites(name):
    settings = {"model.weights": "", "model.streams": "two", "data.size": 64, "loss.reversal": 1}
    config = load_config(name, settings)
    network = build_network(config, {"gloss": "abc"}, signer_count=3).clone(
        dtype=jax.numpy.bfloat16
    )
    state = jax.eval_shape(
        lambda x: create_train_state(x, config, 10), get_variable_shapes(network)
    )
    spec = network.backbone.modality.get_example_spec()
    if isinstance(spec, Window):
        spec = TrainingWindow(spec.frames.update(dtype=np.uint8), spec.points, np.zeros(2, int))
    elif name != "skeleton":
        spec = PosedFrames(spec, None)
    batch = BATCH._replace(inputs=jax.tree.map(lambda x: np.zeros((8, *x.shape), x.dtype), spec))
    step = jax.jit(partial(train_step, network=network, config=config, steps=10))
    traced = step.trace(state, jax.tree.map(lambda x: x[None], batch))

    def lower_to_text(platform):
        return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)

    rewrites = re.compile(r"cpu_convolution\.py|winograd\.py")
    for platform in ("cuda", "tpu"):
        assert not rewrites.search(text := lower_to_text(platform))
        assert ("reduce_window" in text) == (name in ("resnet18", "vknet:small"))
    assert name != "shallow" or rewrites.search(lower_to_text("cpu"))
