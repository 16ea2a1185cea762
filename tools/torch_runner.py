"""Applies and trains a job's PyTorch model, as the job's implementation specifies.

"eager" is float32 with PyTorch's defaults. "uncompiled" is channels-last, with a fused optimiser
and with bfloat16 where the hardware supports it. "tuned" adds `torch.compile` on a GPU.
"loader" is "tuned" with another source of input.
"""

from collections.abc import Callable

import torch
import torch_skeleton
import torch_vknet
from benchmark_jobs import Job
from torch import Tensor
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torch_models import MotionNetwork, Network
from torch_muon import Muon

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# Emulated bfloat16 is many times slower than float32, and would be an unfair baseline.
HAS_BFLOAT16 = (
    torch.cuda.is_bf16_supported(including_emulation=False)
    if DEVICE == "cuda"
    else torch.cpu._is_avx512_bf16_supported()
)
torch.backends.cudnn.benchmark = True  # XLA also tries several algorithms.


class TorchRunner:
    """The model of `job` with `class_count` classes. Maps input tensors to each head's logits."""

    def __init__(self, job: Job, class_count: int, training: bool = False) -> None:
        self.config = job.load_flat_config()
        self.backbone = self.config["model.backbone"]
        self.class_count = class_count
        self.training = training
        self.is_tuned = job.implementation != "eager"
        self.precision = "bfloat16" if self.is_tuned and HAS_BFLOAT16 else "float32"
        self.layout = torch.contiguous_format
        if self.is_tuned and self.backbone != "skeleton":
            self.layout = (
                torch.channels_last_3d if self.backbone == "vknet" else torch.channels_last
            )
        if self.is_tuned and DEVICE == "cuda":
            torch.set_float32_matmul_precision("high")
        self.model = self._build_model().to(DEVICE, memory_format=self.layout)
        self._forward = self.model
        if job.implementation in ("tuned", "loader") and DEVICE == "cuda":
            # Kernel launches limit the skeleton network, so it uses CUDA graphs.
            mode = "reduce-overhead" if self.backbone == "skeleton" else "default"
            self._forward = torch.compile(self.model, mode=mode, dynamic=False)

    def __call__(self, inputs: list[Tensor]) -> dict[str, Tensor]:
        inputs = [x.contiguous(memory_format=self.layout) for x in inputs]
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.precision == "bfloat16"):
            return {name: x.float() for name, x in self._apply_model(self._forward, inputs).items()}

    @property
    def inference_batch_size(self) -> int:
        """The number of clips in a batch that saturates the device."""
        if self.backbone == "vknet":
            return 2 * self.config["train.batch_size"] if DEVICE == "cuda" else 1
        if self.backbone == "skeleton":
            return 1024 if DEVICE == "cuda" else 128
        return 64 if DEVICE == "cuda" else 8

    def create_random_inputs(self, clip_count: int, device: str = DEVICE) -> list[Tensor]:
        """Return preprocessed inputs for `clip_count` clips, already on `device`."""
        frame_count = self.config["data.frames"]
        size = self.config["data.size"]
        shapes = [(clip_count * frame_count, 3, size, size)]
        if self.backbone == "skeleton":
            shapes = [
                (clip_count, frame_count, 2, torch_skeleton.HAND_FEATURE_COUNT),
                (clip_count, frame_count, torch_skeleton.POSITION_FEATURE_COUNT),
            ]
        elif self.backbone == "vknet":
            shapes = [
                (clip_count, channel_count, length, side, side)
                for channel_count, side in (
                    (3, size),
                    (len(torch_vknet.KEYPOINT_INDICES), size // 2),
                )
                for length in (frame_count, frame_count // 2)
            ]
        return [torch.randn(x, device=device).contiguous(memory_format=self.layout) for x in shapes]

    def standardise_clips(self, clips: Tensor) -> list[Tensor]:
        """Return the inputs for `clips`, pixels of shape (clips, time, size, size, 3)."""
        pixels = clips.to(DEVICE, non_blocking=True).float()
        centred = pixels - pixels.mean((1, 2, 3), keepdim=True)
        pixels = centred / (centred.std((1, 2, 3, 4), keepdim=True) + 0.04 * 255)
        return [pixels.flatten(0, 1).permute(0, 3, 1, 2)]

    def predict_probabilities(self, clips: Tensor) -> Tensor:
        """Standardise and classify `clips`."""
        return self(self.standardise_clips(clips))["gloss"].softmax(1)

    def create_optimizers(self) -> list[torch.optim.Optimizer]:
        """Return the optimisers of the config. With Muon, AdamW updates all but the kernels."""
        name = self.config["optimizer.name"]
        options = {
            "lr": self.config["optimizer.learning_rate"],
            "weight_decay": self.config["optimizer.weight_decay"],
        }
        parameters = dict(self.model.named_parameters())
        optimizers: list[torch.optim.Optimizer] = []
        if name == "muon":
            names = [name for name, x in parameters.items() if x.ndim > 1 and name != "directions"]
            kernels = [parameters.pop(name) for name in names]
            if HAS_BFLOAT16 and self.backbone == "skeleton":
                muon = torch.optim.Muon(kernels, adjust_lr_fn="match_rms_adamw", **options)
            else:
                muon = Muon(kernels, dtype=getattr(torch, self.precision), **options)
            optimizers.append(muon)
        adam_type = torch.optim.Adam if name == "adam" else torch.optim.AdamW
        return [*optimizers, adam_type(parameters.values(), fused=self.is_tuned or None, **options)]

    def run_train_step(
        self, optimizers: list[torch.optim.Optimizer], inputs: list[Tensor], labels: Tensor
    ) -> None:
        """Update the model on `inputs` and `labels`, without synchronising with the device."""
        for optimizer in optimizers:
            optimizer.zero_grad()
        smoothing = self.config["loss.label_smoothing"]
        loss = sum(
            functional.cross_entropy(logits, labels, label_smoothing=smoothing)
            for logits in self(inputs).values()
        )
        loss.backward()
        if clip_norm := self.config["optimizer.clip_norm"]:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip_norm)
        for optimizer in optimizers:
            optimizer.step()

    def count_operations(self) -> int:
        """Return the floating-point operations per clip, with direct convolutions."""
        clip_count = 2  # BatchNorm requires more than one.
        with torch.device("meta"):
            model = self._build_model()
        with FlopCounterMode(display=False) as counter:
            logits = self._apply_model(model, self.create_random_inputs(clip_count, "meta"))
            if self.training:
                sum(x.sum() for x in logits.values()).backward()
        return counter.get_total_flops() // clip_count

    def describe_usage(self) -> dict:
        """Return the precision and the peak device memory, which is 0 on a CPU."""
        peak_bytes = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else 0
        return {"precision": self.precision, "memory_gb": peak_bytes / 1e9}

    def _build_model(self) -> torch.nn.Module:
        config = self.config
        dropout = config["model.dropout"]
        if self.backbone == "vknet":
            model = torch_vknet.VKNet(self.class_count, config["model.width"])
        elif self.backbone == "skeleton":
            model = torch_skeleton.SkeletonNetwork(self.class_count, dropout=dropout)
        elif self.backbone.endswith("_tcn"):
            model = MotionNetwork(self.backbone, config["data.size"], self.class_count, dropout)
        else:
            sizes = config["data.size"], config["model.lstm_size"], self.class_count
            model = Network(
                self.backbone,
                *sizes,
                config["model.readout"],
                dropout,
                config["model.batch_norm"],
                config["model.conv_batch_norm"],
            )
        return model.train(self.training)

    def _apply_model(self, model: Callable, inputs: list[Tensor]) -> dict[str, Tensor]:
        if self.backbone == "vknet":
            return model(inputs)
        if self.backbone == "skeleton":
            return {"gloss": model(*inputs)}
        return {"gloss": model(inputs[0], len(inputs[0]) // self.config["data.frames"])}
