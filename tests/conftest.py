"""Shared fixtures. Tests in this process see four CPU devices; commands in subprocesses see one."""

import functools
import gc
import logging
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import synthetic
from hypothesis import settings

import sldisent
from sldisent.cli.main import GC_THRESHOLD
from sldisent.corpus.manifest import parse_entries, read_manifest_rows
from sldisent.corpus.synthetic.corpus import SIGNS, synthetic_corpus
from sldisent.io.video import write_video
from sldisent.models.backbones import build_backbone
from sldisent.runs.runtime import configure_process

gc.set_threshold(GC_THRESHOLD)
os.environ["SLDISENT_PRECISION"] = "float32"  # So that tolerances hold on any processor.
USERS_ENVIRONMENT = dict(os.environ)
# These networks are tiny, so compiling them takes longer than running them.
QUICK_TO_COMPILE = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {QUICK_TO_COMPILE}".strip()
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

VKNET = Path(__file__).parent / "vknet"
# With the LSTM and AdamW, the config `shallow` compiles faster.
LSTM_SETTINGS = {
    "model.backbone": "shallow",
    "model.batch_norm": True,
    "model.readout": "mean",
    "optimizer.name": "adamw",
    "optimizer.learning_rate": 5e-4,
    "optimizer.clip_norm": 5.0,
}
TINY = {
    **LSTM_SETTINGS,
    "data.frames": 4,
    "data.size": 32,
    "model.lstm_size": 16,
    "train.batch_size": 8,
    "train.steps": 12,
    "train.checkpoint_every": 3,
    "train.validate_every": 4,
}
SKELETON = {
    "model.width": 0.25,
    "model.members": 2,
    "model.heads": "gloss,movement",
    "model.multi_label": "movement",
    "train.batch_size": 7,
    "train.steps": 30,
}


@pytest.fixture(scope="session", autouse=True)
def compile_each_program_once(tmp_path_factory, worker_id):
    """All workers and their subprocesses share one cache, apart from the user's."""
    jax.devices()  # This process keeps its accelerator, and leaves the CPU to subprocesses.
    directory = tmp_path_factory.getbasetemp()
    cache = {"SLDISENT_CACHE": str(directory if worker_id == "master" else directory.parent)}
    for environment in (os.environ, USERS_ENVIRONMENT):
        environment.update(cache, JAX_PLATFORMS="cpu")
    configure_process()


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    return synthetic_corpus(
        tmp_path_factory.mktemp("corpus"), signers=10, takes=1, signs=SIGNS[::3]
    )


@pytest.fixture(scope="session")
def store(manifest, tmp_path_factory):
    return sldisent.prepare(manifest, tmp_path_factory.mktemp("store"), size=48)


@pytest.fixture(scope="session")
def full_store(manifest, tmp_path_factory):
    return sldisent.prepare(manifest, tmp_path_factory.mktemp("full"), view="full", size=64)


@pytest.fixture(scope="session")
def vknet_run(full_store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("vknet")
    settings = {
        "model.streams": "keypoints",
        "data.size": 64,
        "model.heads": "gloss,movement",
        "model.multi_label": "movement",
        "train.batch_size": 3,
        "train.steps": 2,
        "train.calibrate": False,
    }
    sldisent.train("vknet:small+reversal", full_store.path, directory, settings)
    return directory


@pytest.fixture(scope="session")
def run(store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    sldisent.train("shallow", store.path, directory, TINY | {"model.heads": "gloss,location"})
    return directory


@pytest.fixture(scope="session")
def skeleton_run(store, tmp_path_factory):
    directory = tmp_path_factory.mktemp("skeleton")
    sldisent.train("skeleton", store.path, directory, SKELETON)
    return directory


@pytest.fixture(scope="session")
def command():
    """Starts `sldisent` as a user would."""

    def start(*words, optimised=False):
        return subprocess.Popen(
            [sys.executable, "-m", "sldisent", *map(str, words)],
            env=USERS_ENVIRONMENT if optimised else os.environ,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    return start


@pytest.fixture
def shared():
    directory = Path(__file__).parents[2] / "shared/data"
    if not directory.is_dir():
        pytest.skip("needs the real videos and annotation files")
    return directory


@pytest.fixture
def wlasl(shared):
    return shared / "wlasl100"


@functools.lru_cache(maxsize=1)
def release_weights(model):
    """Synthetic weights with the keys of one of the release's models."""
    return synthetic.make_weights(VKNET / f"state_dict_{model}.tsv", seed=0)


@pytest.fixture(autouse=True)
def forget_the_command_lines_log_handler():
    """It writes to a stream that pytest closes after the test."""
    yield
    logging.getLogger("sldisent").handlers.clear()


def build_modality(config, view=None):
    return build_backbone(config, view).modality


def sample_training_inputs(modality, clips):
    """Return an augmented network input for each of `clips`, seeded by its index."""
    augment = jax.jit(modality.augment_example)
    return [
        jax.device_get(augment(modality.preprocess_training_clip(clip), jax.random.key(index)))
        for index, clip in enumerate(clips)
    ]


def read_manifest(path, label_columns=(), encoding=None):
    return parse_entries(read_manifest_rows(path, encoding, label_columns), path, label_columns)


def stand_in_video(path, frames=3, fps=25):
    """Noise that depends on the file's name, so that no two are copies."""
    rng = np.random.default_rng(list(path.parent.name.encode() + path.name.encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_video(path, rng.integers(256, size=(frames, 32, 32, 3), dtype=np.uint8), fps)


def snapshot(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
