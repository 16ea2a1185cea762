"""The worker that times PyTorch."""

import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch_vknet
from benchmark_jobs import (
    MAX_VIDEO_COUNT,
    Job,
    measure_repeated_calls,
    run_worker,
    summarise_end_to_end,
)
from torch.nn import functional
from torch_runner import DEVICE, HAS_BFLOAT16, TorchRunner

_SYNTHETIC_CLASS_COUNT = 8
_RELEASE_CLASS_COUNT = 2000
_LOADER_BATCH_SIZE = 8  # Small, so that every worker process has work.


def count_classes(job: Job) -> int:
    """Return the number of glosses. That of synthetic signers is known before they are drawn."""
    return len({clip[2] for clip in job.list_clips()}) if job.manifest else _SYNTHETIC_CLASS_COUNT


def get_batches_per_call(runner: TorchRunner) -> int:
    """Return the number of batches between two synchronisations with the device."""
    if DEVICE == "cpu":
        return 1
    return 4 if runner.backbone == "vknet" else 32


def measure_model(
    job: Job, runner: TorchRunner, call: Callable[[], object], clip_count: int, pass_count: int = 1
) -> dict:
    """Time `call`, which applies the model `pass_count` times to each of `clip_count` clips."""

    def call_and_synchronise() -> None:
        call()
        torch.get_device_module(DEVICE).synchronize()

    with torch.set_grad_enabled(runner.training):
        result = measure_repeated_calls(job, call_and_synchronise, clip_count)
    if job.counts_operations:
        result["operations"] = runner.count_operations() * pass_count
    return result | runner.describe_usage()


def describe_machine(job: Job) -> dict:
    """Return the device and version. With `job.counts_operations`, also the FLOP/s by dtype."""
    cuda_version = f" {torch.version.cuda}" if DEVICE == "cuda" else ""
    dtypes = ("float32", "bfloat16") if HAS_BFLOAT16 else ("float32",)
    return {
        "platform": "gpu" if DEVICE == "cuda" else "cpu",
        "versions": f"torch {torch.__version__} on {DEVICE}{cuda_version}",
        "matrix_rates": {x: measure_matrix_rate(job, x) for x in dtypes if job.counts_operations},
    }


def measure_matrix_rate(job: Job, dtype: str) -> float:
    """Return the FLOP/s of a large matrix product in `dtype`."""
    size = 8192 if DEVICE == "cuda" else 2048
    x = torch.randn(size, size, device=DEVICE).to(getattr(torch, dtype))
    # The BLAS behind `@` is slow on some processors, so a convolution also does the product.
    pixels = x.view(1, size, 1, size).permute(0, 3, 1, 2)
    calls = (
        lambda: (x @ x)[0, 0].item(),
        lambda: functional.conv2d(pixels, x[..., None, None])[0, 0, 0, 0].item(),
    )
    return max(max(measure_repeated_calls(job, call, 2 * size**3)["rates"]) for call in calls)


def benchmark_train(job: Job) -> dict:
    runner = TorchRunner(job, count_classes(job), training=True)
    batch_size = runner.config["train.batch_size"]
    inputs = runner.create_random_inputs(batch_size)
    labels = torch.randint(runner.class_count, (batch_size,), device=DEVICE)
    optimizers = runner.create_optimizers()
    step_count = get_batches_per_call(runner)

    def run_steps() -> None:
        for _ in range(step_count):
            runner.run_train_step(optimizers, inputs, labels)

    return measure_model(job, runner, run_steps, step_count * batch_size)


def benchmark_evaluate(job: Job) -> dict:
    runner = TorchRunner(job, count_classes(job))
    inputs = runner.create_random_inputs(runner.inference_batch_size)
    batch_count = get_batches_per_call(runner)

    def classify_batch() -> torch.Tensor:
        logits = runner(inputs)
        if runner.backbone == "vknet":
            return torch_vknet.average_fused_heads(logits)
        return logits["gloss"].softmax(1)

    return measure_model(
        job,
        runner,
        lambda: torch.cat([classify_batch() for _ in range(batch_count)]).cpu(),
        batch_count * runner.inference_batch_size,
    )


def benchmark_loader(job: Job) -> dict:
    """Time `evaluate` with input from the store, which worker processes decode."""
    from torch_datasets import StoreDataset, create_loader

    runner = TorchRunner(job, count_classes(job))
    dataset = StoreDataset(job.run_path, job.store_path, "train")
    loader = create_loader(dataset, _LOADER_BATCH_SIZE)
    iter(loader)  # Forks the workers before the model starts any threads.
    return measure_model(job, runner, lambda: classify_batches(runner, loader), len(dataset))


def classify_batches(runner: TorchRunner, batches: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return the probabilities for `batches` of `_LOADER_BATCH_SIZE` clips, on the host."""
    batch_size = runner.inference_batch_size
    probabilities = []
    for group in itertools.batched(batches, batch_size // _LOADER_BATCH_SIZE):
        clips = torch.cat([batch.to(DEVICE, non_blocking=True) for batch in group])
        # On a GPU, another shape would be compiled again.
        indices = torch.arange(batch_size if DEVICE == "cuda" else len(clips), device=DEVICE)
        padded = clips[indices % len(clips)] if len(indices) > len(clips) else clips
        probabilities.append(runner.predict_probabilities(padded)[: len(clips)])
    return torch.cat(probabilities).cpu()


def benchmark_predict(job: Job) -> dict:
    """Time decoding with sldisent's own code, and classification with PyTorch."""
    from sldisent.io.parallel import get_cpu_count, map_with_prefetch
    from sldisent.io.video import VideoFile
    from sldisent.keypoints.files import read_keypoints
    from sldisent.runs.metadata import Run

    runner = TorchRunner(job, count_classes(job))
    modality = Run.open(job.run_path).modality
    clips = job.list_clips()[:MAX_VIDEO_COUNT]
    batch_size = runner.inference_batch_size

    def read_clip(clip: tuple[Path, Path, str]) -> np.ndarray:
        (example,) = modality.preprocess_video(VideoFile(clip[0]), read_keypoints(clip[1]))
        return modality.get_frames(example)

    def predict_videos() -> None:
        with map_with_prefetch(read_clip, clips, get_cpu_count(), batch_size) as examples:
            for batch in itertools.batched(examples, batch_size):
                runner.predict_probabilities(torch.from_numpy(np.stack(batch))).cpu()

    return measure_model(job, runner, predict_videos, len(clips))


def benchmark_predict_arrays(job: Job) -> dict:
    runner = TorchRunner(job, _RELEASE_CLASS_COUNT)
    weights = safetensors.torch.load_file(Path(job.directory, "vknet.safetensors"))
    runner.model.load_state_dict(weights, strict=False)
    video, keypoints = np.load(Path(job.directory, "clip.npz")).values()
    sizes = runner.config["data.frames"], runner.config["data.size"]

    def predict_clip() -> None:
        inputs = torch_vknet.preprocess_clip(video, keypoints, *sizes, DEVICE)
        torch_vknet.average_fused_heads(runner(inputs)).cpu()

    return measure_model(job, runner, predict_clip, 1)


def benchmark_explain(job: Job) -> dict:
    """Time AOSA's occlusion loop on the tubes that sldisent traced."""
    runner = TorchRunner(job, count_classes(job))
    tubes = np.load(job.run_path.with_suffix(".npz"))
    frames, centres, groups = (torch.from_numpy(x).to(DEVICE) for x in tubes.values())
    frames = frames.float()
    size = frames.shape[1]
    coordinates = (torch.arange(size, device=DEVICE) + 0.5) / size
    blank = frames.mean((0, 1, 2)) - frames

    def explain_clip() -> None:
        unmasked, target = runner.predict_probabilities(frames[None])[0].max(0)
        total = torch.zeros(frames.shape[:3], device=DEVICE)
        for batch in groups.split(runner.inference_batch_size):
            x, y = ((coordinates - centres[batch][..., None]).abs() < 1 / 14).unbind(3)
            masks = (y[..., None] & x[..., None, :]).any(1).float()
            masked = runner.predict_probabilities(frames + masks[..., None] * blank)[:, target]
            total += torch.tensordot((unmasked - masked) / masks.sum((1, 2, 3)), masks, 1)
        total.cpu()

    return measure_model(job, runner, explain_clip, 1, pass_count=len(groups) + 1)


def benchmark_end_to_end(job: Job) -> dict:
    """Time the whole process: imports, training from the videos, and scoring val and test once."""
    from torch.utils.data import RandomSampler
    from torch_datasets import VideoDataset, create_loader

    clips = job.list_clips()
    glosses = sorted({gloss for _, _, gloss in clips})
    runner = TorchRunner(job, len(glosses), training=True)
    config = runner.config
    batch_size = config["train.batch_size"]
    step_count = math.ceil(config["train.epochs"] * len(clips) / batch_size)
    dataset = VideoDataset(clips, glosses, config, training=True)
    sampler = RandomSampler(dataset, num_samples=step_count * batch_size)
    optimizers = runner.create_optimizers()
    for step, (frames, labels) in enumerate(create_loader(dataset, batch_size, sampler=sampler)):
        warmup = min(1, (step + 1) / max(1, config["optimizer.warmup"] * step_count))
        decay = (1 + math.cos(math.pi * step / step_count)) / 2
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = config["optimizer.learning_rate"] * warmup * decay
        inputs = runner.standardise_clips(frames)
        runner.run_train_step(optimizers, inputs, labels.to(DEVICE, non_blocking=True))
    torch.save(runner.model.state_dict(), Path(job.output_directory, "model.pt"))

    @torch.no_grad()
    def compute_accuracy(split: str) -> float:
        dataset = VideoDataset(job.list_clips(split), glosses, config, training=False)
        batches = (frames for frames, _ in create_loader(dataset, _LOADER_BATCH_SIZE))
        return np.mean(classify_batches(runner, batches).argmax(1).numpy() == dataset.labels)

    runner.model.eval()
    _, accuracy = map(compute_accuracy, ("val", "test"))
    return runner.describe_usage() | summarise_end_to_end(job, accuracy)


if __name__ == "__main__":
    run_worker(globals())
