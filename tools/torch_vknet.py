"""VKNet in plain PyTorch, written from its specification, with the release's key names.

It is the benchmark's baseline and the tests' oracle.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

KEYPOINT_INDICES = [*range(91, 133), *range(71, 90, 2), *range(11)]
INCEPTION_CHANNELS = [
    (64, 96, 128, 16, 32, 32),
    (128, 128, 192, 32, 96, 64),
    (192, 96, 208, 16, 48, 64),
    (160, 112, 224, 24, 64, 64),
    (128, 128, 256, 24, 64, 64),
    (112, 144, 288, 32, 64, 64),
    (256, 160, 320, 32, 128, 128),
    (256, 160, 320, 32, 128, 128),
    (384, 192, 384, 48, 128, 128),
]
LATERAL_LAYERS = (0, 3, 6, 12)  # The layers that laterals follow.
HEAD_STREAMS = {
    "rgb_h": [0],
    "rgb_l": [1],
    "kp_h": [2],
    "kp_l": [3],
    "fuse_h": [0, 2],
    "fuse_l": [1, 3],
    "fuse": [0, 1, 2, 3],
}


def build_module_dict(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


def build_sequential(**modules: nn.Module) -> nn.Sequential:
    sequence = nn.Sequential()
    for name, module in modules.items():
        sequence.add_module(name, module)
    return sequence


def build_conv_bn_relu(
    inputs: int, outputs: int, suffix: str = "", window: tuple = (1, 1, 1), stride: int = 1
) -> dict:
    """Return a convolution, BatchNorm and ReLU, keyed by names that end in `suffix`."""
    strides = [stride if n > 1 else 1 for n in window]
    padding = [n // 2 for n in window]
    return {
        f"conv{suffix}": nn.Conv3d(inputs, outputs, window, strides, padding, bias=False),
        f"bn{suffix}": nn.BatchNorm3d(outputs, eps=1e-3),
        f"relu{suffix}": nn.ReLU(inplace=True),
    }


def build_separable_conv(
    inputs: int, outputs: int, size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a spatial and then a temporal convolution of kernel size `size`."""
    return build_sequential(
        **build_conv_bn_relu(inputs, outputs, "_s", (1, size, size), stride),
        **build_conv_bn_relu(outputs, outputs, "_t", (size, 1, 1), stride),
    )


class InceptionBlock(nn.Module):
    def __init__(self, inputs: int, a: int, b1: int, b2: int, c1: int, c2: int, d: int) -> None:
        super().__init__()
        self.branch0 = nn.Sequential(build_sequential(**build_conv_bn_relu(inputs, a)))
        self.branch1 = nn.Sequential(
            build_sequential(**build_conv_bn_relu(inputs, b1)), build_separable_conv(b1, b2)
        )
        self.branch2 = nn.Sequential(
            build_sequential(**build_conv_bn_relu(inputs, c1)), build_separable_conv(c1, c2)
        )
        self.branch3 = nn.Sequential(
            nn.MaxPool3d(3, 1, 1), build_sequential(**build_conv_bn_relu(inputs, d))
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.children()], 1)


def build_stream(inputs: int, width: float, layer_count: int) -> tuple[nn.Module, list[int]]:
    """Return the first `layer_count` layers of an S3D, and the output channels of each."""

    def scale_channels(channels: int) -> int:
        return 8 * max(1, round(channels * width / 8))

    stem = scale_channels(64)
    spatial_pool = nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1))
    layers = [
        build_separable_conv(inputs, stem, 7, 2),
        spatial_pool,
        build_sequential(**build_conv_bn_relu(stem, stem)),
        build_separable_conv(stem, scale_channels(192)),
        spatial_pool,
    ]
    channels = [stem] * 3 + [scale_channels(192)] * 2
    for block_channels in INCEPTION_CHANNELS:
        if len(layers) in (7, 13):
            layers.append(nn.MaxPool3d(3, 2, 1) if len(layers) == 7 else nn.MaxPool3d(2, 2))
            channels.append(channels[-1])
        sizes = list(map(scale_channels, block_channels))
        layers.append(InceptionBlock(channels[-1], *sizes))
        channels.append(sum(sizes) - sizes[1] - sizes[3])
    return build_module_dict(
        backbone=build_module_dict(base=nn.Sequential(*layers[:layer_count]))
    ), channels[:layer_count]


def build_laterals(
    channels: list[int], window: tuple[int, int, int], upsample: bool
) -> nn.ModuleList:
    """Return the lateral convolutions, which are transposed if `upsample` is true."""
    stride = [(n + 1) // 2 for n in window]
    padding = [n // 2 for n in window]
    conv_type = partial(nn.ConvTranspose3d, output_padding=padding) if upsample else nn.Conv3d
    return nn.ModuleList(
        build_sequential(
            conv=conv_type(channels[i], channels[i], window, stride, padding, bias=False)
        )
        for i in LATERAL_LAYERS
        if i < len(channels)
    )


class VKNet(nn.Module):
    """Four S3D streams and seven heads. A `layer_count` below 16 truncates each stream."""

    def __init__(self, classes: int, width: float = 1.0, layer_count: int = 16) -> None:
        super().__init__()
        self.layer_count = layer_count
        channels = build_stream(3, width, layer_count)[1]

        def build_stream_pair() -> nn.Module:
            return build_module_dict(
                rgb_stream=build_stream(3, width, layer_count)[0],
                pose_stream=build_stream(len(KEYPOINT_INDICES), width, layer_count)[0],
                rgb_stream_lateral=build_laterals(channels, (1, 3, 3), upsample=True),
                pose_stream_lateral=build_laterals(channels, (1, 3, 3), upsample=False),
            )

        temporal_laterals = {
            f"{modality}_{direction}": build_laterals(
                channels, (3, 1, 1), upsample=direction == "low2high"
            )
            for modality in ("rgb", "pose")
            for direction in ("low2high", "high2low")
        }
        heads = {
            f"visual_head_{name}": build_sequential(
                gloss_output_layer=nn.Linear(channels[-1] * len(stream_indices), classes)
            )
            for name, stream_indices in HEAD_STREAMS.items()
        }
        self.recognition_network = build_module_dict(
            visual_backbone_fourstream=build_module_dict(
                ts_high=build_stream_pair(), ts_low=build_stream_pair(), **temporal_laterals
            ),
            **heads,
        )

    def forward(self, x: list[Tensor]) -> dict[str, Tensor]:
        """Return the logits of each head. `x` has the inputs of rgb_h, rgb_l, kp_h and kp_l."""
        net = self.recognition_network.visual_backbone_fourstream
        high = net.ts_high
        low = net.ts_low
        streams = [high.rgb_stream, low.rgb_stream, high.pose_stream, low.pose_stream]
        lateral_stages = [
            (
                [
                    high.rgb_stream_lateral,
                    low.rgb_stream_lateral,
                    high.pose_stream_lateral,
                    low.pose_stream_lateral,
                ],
                [2, 3, 0, 1],
            ),
            (
                [net.rgb_low2high, net.rgb_high2low, net.pose_low2high, net.pose_high2low],
                [1, 0, 3, 2],
            ),
        ]
        for i in range(self.layer_count):
            x = [stream.backbone.base[i](y) for stream, y in zip(streams, x, strict=True)]
            for laterals, sources in lateral_stages if i in LATERAL_LAYERS else []:
                x = [
                    y + lateral[LATERAL_LAYERS.index(i)](x[source])
                    for y, lateral, source in zip(x, laterals, sources, strict=True)
                ]
        pooled = [
            functional.avg_pool3d(y, (min(2, y.shape[2]), *y.shape[3:]), 1).mean((2, 3, 4))
            for y in x
        ]
        return {
            name: self.recognition_network[f"visual_head_{name}"](
                torch.cat([pooled[i] for i in stream_indices], 1)
            )
            for name, stream_indices in HEAD_STREAMS.items()
        }


def average_fused_heads(logits: dict[str, Tensor]) -> Tensor:
    """Return the mean softmax of the three fused heads in `logits`."""
    return sum(logits[name].softmax(1) for name in ("fuse", "fuse_h", "fuse_l")) / 3


def preprocess_clip(
    video: np.ndarray, keypoints: np.ndarray, frames: int, size: int, device: str = "cpu"
) -> list[Tensor]:
    """Return the four stream inputs, with a batch axis, for the central window of `video`.

    `video` is uint8 RGB. The window has `frames` frames of `size` x `size` pixels.
    """
    frame_indices = np.clip(int((len(video) - frames) / 2) + np.arange(frames), 0, len(video) - 1)
    pixels = torch.from_numpy(video[frame_indices]).to(device).permute(0, 3, 1, 2).flip(1) / 255
    scale = np.float32([256 / video.shape[2], 256 / video.shape[1]])
    points = torch.from_numpy(keypoints[frame_indices][:, KEYPOINT_INDICES, :2] * scale).to(device)
    columns, rows = (
        (-((torch.arange(256, device=device) - points[..., None]) ** 2) / 128).exp().unbind(2)
    )
    inputs = []
    for images, side in ((pixels, size), (rows[..., :, None] * columns[..., None, :], size // 2)):
        full_window = (
            2 * functional.interpolate(images, side, mode="bilinear").transpose(0, 1)[None] - 1
        )
        inputs += [
            full_window.contiguous(),
            full_window[:, :, frames // 4 : 3 * frames // 4].contiguous(),
        ]
    return inputs
