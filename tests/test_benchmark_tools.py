"""The scheduler, the step timer and the PyTorch baselines in tools/."""

import json
import time

import jax
import numpy as np
import pytest
from benchmark_jobs import Job
from benchmark_scheduler import Scheduler, Task
from benchmark_sldisent import measure_training_steps
from benchmark_tasks import TOOLS

from sldisent.config.loading import load_config
from sldisent.models.network import build_network, initialise_variables
from sldisent.models.skeleton_features import compute_handshape_features, compute_position_features

WORKER_SOURCE = """
import time
from pathlib import Path
from benchmark_jobs import run_worker, wait_for_exclusive_access

def succeed(job):
    return {"value": 1}

def raise_error(job):
    raise ValueError("invalid input")

def allocate_memory(job):
    marker = Path(job.directory, "attempted")
    if not marker.exists():
        marker.touch()
        raise RuntimeError("CUDA out of memory")

def write_heartbeats(job):
    while not Path(job.directory, "stop").exists():
        with Path(job.directory, "heartbeats").open("a") as file:
            file.write(".")
        time.sleep(0.005)

def count_heartbeats(job):
    path = Path(job.directory, "heartbeats")
    while not path.exists():
        time.sleep(0.005)
    wait_for_exclusive_access(job)
    size = path.stat().st_size
    time.sleep(0.1)
    Path(job.directory, "stop").touch()
    return {"count": path.stat().st_size - size}

run_worker(globals())
"""


@pytest.fixture
def create_task(tmp_path):
    script = tmp_path / "worker.py"
    script.write_text(WORKER_SOURCE)
    return lambda function, *dependencies: Task(
        function,
        script,
        function,
        Job(str(tmp_path)),
        dependencies,
        environment={"PYTHONPATH": str(TOOLS)},
    )


def run_tasks(directory, tasks, timeout=60):
    scheduler = Scheduler(directory, process_count=2, deadline=time.monotonic() + timeout)
    return {task.name: result for task, result in scheduler.run_tasks(tasks)}


def test_scheduler_skips_dependents_of_failure_and_retries_out_of_memory(tmp_path, create_task):
    tasks = [create_task("succeed", create_task("raise_error")), create_task("allocate_memory")]

    actual = {name: result.error for name, result in run_tasks(tmp_path, tasks).items()}

    assert actual == {
        "raise_error": "failed: ValueError: invalid input",
        "succeed": "skipped: requires raise_error",
        "allocate_memory": "",
    }


def test_scheduler_suspends_other_workers_during_timed_section(tmp_path, create_task):
    results = run_tasks(tmp_path, map(create_task, ("write_heartbeats", "count_heartbeats")))

    assert results["count_heartbeats"].values["count"] == 0
    assert results["write_heartbeats"].error == ""


def test_scheduler_times_out_running_and_pending_tasks(tmp_path, create_task):
    results = run_tasks(tmp_path, [create_task("succeed", create_task("write_heartbeats"))], 0.2)

    assert [result.error for result in results.values()] == ["timed out", "timed out"]


def test_training_rate_excludes_compilation_groups_and_partial_row(tmp_path):
    rows = [
        {"split": "train", "seconds": seconds, "input_seconds": seconds / 10}
        for seconds in np.repeat([9.0, 3.0, 0.5, 0.25, 0.125], 8)
    ]
    path = tmp_path / "metrics.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"split": "tr')

    actual = measure_training_steps(Job(str(tmp_path)), path, batch_size=4)

    assert actual["rates"] == [8, 16, 32]
    assert actual["input_fraction"] == pytest.approx(0.1)


@pytest.mark.slow
def test_skeleton_training_logits_match_pytorch():
    torch = pytest.importorskip("torch")
    from torch_skeleton import SkeletonNetwork

    config = load_config("skeleton", {"model.width": 0.125, "model.dropout": 0.0})
    network = build_network(config, {"gloss": "abcde"}, signer_count=0)
    variables = initialise_variables(network, seed=0)
    modality = network.backbone.modality
    rng = np.random.default_rng(0)
    examples = jax.tree.map(lambda x: rng.random((6, *x.shape), "f"), modality.get_example_spec())

    @jax.jit
    def compute_features_and_logits(variables, examples):
        gestures = jax.vmap(lambda x: modality.augment_example(x, None))(examples)
        outputs, _ = network.apply(variables, examples, training=True, mutable=True)
        hands = jax.vmap(compute_handshape_features)(gestures)
        return hands, jax.vmap(compute_position_features)(gestures), outputs.logits["gloss"]

    hands, positions, expected = map(np.array, compute_features_and_logits(variables, examples))
    parameters = jax.tree.map(lambda x: torch.tensor(np.array(x[0])), variables["params"])
    reference = SkeletonNetwork(class_count=5, channel_count=16)
    reference.directions.data = parameters["head0"]["directions"]
    for name, layer in reference.encoder.items():
        layer.linear.weight.data = parameters["encoder"][name]["kernel"].T

    actual = reference(torch.from_numpy(hands), torch.from_numpy(positions))

    np.testing.assert_allclose(actual.detach(), expected, atol=1e-3)


@pytest.mark.slow
def test_float32_muon_updates_match_pytorch():
    torch = pytest.importorskip("torch")
    from torch_muon import Muon

    torch.manual_seed(0)
    actual, expected = (torch.ones(24, 8, requires_grad=True) for _ in range(2))
    options = {"lr": 0.1, "weight_decay": 0.3}
    optimizers = [
        Muon([actual], dtype=torch.float32, **options),
        torch.optim.Muon([expected], adjust_lr_fn="match_rms_adamw", **options),
    ]
    for gradient in torch.randn(3, 24, 8):
        actual.grad = gradient.clone()
        expected.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()

    np.testing.assert_allclose(actual.detach(), expected.detach(), atol=5e-3)
