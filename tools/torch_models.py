"""The same networks in plain PyTorch: the benchmark's baseline and the tests' oracle."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_temporal import TemporalNetwork

BLOCKS = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}


class Shallow(nn.Module):
    def __init__(
        self,
        size: int,
        batch_norm: bool,
        conv_batch_norm: bool,
        hidden_size: int = 1024,
        embedding_size: int = 512,
    ) -> None:
        super().__init__()
        channels = [3, 8, 16, 24, 32, 40, 48, 56, 64]
        for i in range(8):
            shape = channels[i], channels[i + 1], 3 + i % 2, 1 + i % 2
            conv = nn.Conv2d(*shape, padding=1, bias=not conv_batch_norm)
            conv.norm = nn.BatchNorm2d(channels[i + 1]) if conv_batch_norm else nn.Identity()
            self.add_module(f"conv{i + 1}", conv)
        self.hidden = nn.Linear(64 * (size // 16) ** 2, hidden_size, bias=not batch_norm)
        self.projection = nn.Linear(hidden_size, embedding_size, bias=not batch_norm)
        self.norm1 = nn.BatchNorm1d(hidden_size) if batch_norm else nn.Identity()
        self.norm2 = nn.BatchNorm1d(embedding_size) if batch_norm else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        for i in range(8):
            conv = getattr(self, f"conv{i + 1}")
            x = functional.leaky_relu(conv.norm(conv(x)), 0.2, inplace=True)
        x = x.permute(0, 2, 3, 1).flatten(1)
        return self.norm2(self.projection(functional.leaky_relu(self.norm1(self.hidden(x)), 0.2)))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
        self.downsample = nn.Sequential(*shortcut if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return (y + self.downsample(x)).relu_()


class ResNet(nn.Module):
    """The keys of its `state_dict` are timm's, with `projection` instead of `fc`.

    With three stages in `blocks` it returns the flattened feature map instead.
    """

    def __init__(self, blocks: tuple[int, ...]) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        for stage, count in enumerate(blocks):
            width = 64 << stage
            first = Block(max(64, width // 2), width)
            self.add_module(
                f"layer{stage + 1}",
                nn.Sequential(first, *(Block(width, width) for _ in range(count - 1))),
            )
        self.projection = nn.Linear(512, 512) if len(blocks) == 4 else None

    def forward(self, x: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        x = self.layer3(self.layer2(self.layer1(x)))
        if self.projection is None:
            return x.permute(0, 2, 3, 1).flatten(1)
        return self.projection(self.layer4(x).mean((2, 3)))


class Network(nn.Module):
    """Encoder, LSTM and one head, on normalised frames of shape (clips * time, 3, size, size)."""

    def __init__(
        self,
        backbone: str,
        size: int,
        lstm_size: int,
        classes: int,
        readout: str,
        dropout: float,
        batch_norm: bool = False,
        conv_batch_norm: bool = False,
    ) -> None:
        super().__init__()
        self.encoder = (
            Shallow(size, batch_norm, conv_batch_norm)
            if backbone == "shallow"
            else ResNet(BLOCKS[backbone])
        )
        self.lstm = nn.LSTM(512, lstm_size, batch_first=True)
        self.head0 = nn.Linear(lstm_size, classes)
        self.readout = readout
        self.dropout = nn.Dropout(dropout)

    def forward(self, frames: Tensor, clips: int) -> Tensor:
        states, _ = self.lstm(self.dropout(self.encoder(frames).unflatten(0, (clips, -1))))
        return self.head0(
            self.dropout(states[:, -1] if self.readout == "last" else torch.mean(states, 1))
        )


class MotionNetwork(TemporalNetwork):
    """A backbone whose name ends in "_tcn", and its cosine head. The input is `Network`'s."""

    def __init__(
        self, backbone: str, size: int, classes: int, dropout: float, channel_count: int = 128
    ) -> None:
        frame_size = 2 * channel_count
        sizes = {"mix": (2 * frame_size, channel_count)}
        blocks = BLOCKS.get(backbone.removesuffix("_tcn"))
        if blocks:
            sizes["projection"] = (256 * (size // 16) ** 2, frame_size)
        super().__init__(sizes, classes, channel_count, dropout)
        self.frame_encoder = (
            ResNet(blocks[:3]) if blocks else Shallow(size, True, True, frame_size, frame_size)
        )
        self.offset_norm = nn.BatchNorm1d(frame_size)

    def forward(self, frames: Tensor, clips: int) -> Tensor:
        steps = self.frame_encoder(frames)
        if "projection" in self.encoder:
            steps = self.encoder["projection"](steps)
        steps = steps.unflatten(0, (clips, -1))
        offsets = self.offset_norm((steps - steps.mean(1, keepdim=True)).flatten(0, 1))
        return self.classify_steps(torch.cat([steps, offsets.view(steps.shape)], -1))
