"""VKNet (Zuo, Wei and Mak 2023, arXiv:2303.12080): S3D streams joined by lateral convolutions."""

import re
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from sldisent.modalities.window import Window, WindowModality
from sldisent.models.backbones.base import Backbone, Encoding, Head, HeadLogits, Mode
from sldisent.models.s3d import (
    S3D,
    STAGES,
    Conv3d,
    LayerSettings,
    Profiles,
    Volume,
    count_output_channels,
    initialise_kernels,
)
from sldisent.models.variables import Variables
from sldisent.ops.heatmaps import compute_gaussian_profiles

# Video or keypoints, over the whole window (h) or half of it (l). In the order of the feature.
STREAMS = {
    "four": ("rgb_h", "rgb_l", "kp_h", "kp_l"),
    "two": ("rgb_h", "kp_h"),
    "rgb": ("rgb_h",),
    "keypoints": ("kp_h",),
}
# Each step's window, and its pairs of streams, the one with the finer grid first.
_LATERAL_STEPS = (
    ((1, 3, 3), (("rgb_h", "kp_h"), ("rgb_l", "kp_l"))),
    ((3, 1, 1), (("rgb_h", "rgb_l"), ("kp_h", "kp_l"))),
)


def get_classifier_streams(streams: str) -> dict[str, tuple[str, ...]]:
    """Return the release's heads for `streams`, each with its inputs. The last three predict."""
    names = STREAMS[streams]
    halves = {"fuse_h": ("rgb_h", "kp_h"), "fuse_l": ("rgb_l", "kp_l")} if streams == "four" else {}
    return {name: (name,) for name in names} | halves | ({"fuse": names} if len(names) > 1 else {})


class VKNetBackbone(Backbone):
    """`VKNet`. With `model.ensemble`, head 0 is `head0_rgb_h`, `head0_fuse` and so on."""

    modality_class = WindowModality
    config_keys = frozenset(
        {"model.streams", "model.width", "model.ensemble", "train.rematerialise"}
    )
    shape_keys = frozenset({"model.width"})
    # Heatmaps are nearly all background, so one update can shift a stem's mean by many standard
    # deviations. Running averages over past weights are then stale.
    recomputes_batch_stats = True

    @property
    def embedding_size(self) -> int:
        model = self.config.model
        return len(STREAMS[model.streams]) * count_output_channels(model.width)

    def encode_inputs(self, inputs: Window, keys: PRNGKeyArray | None, mode: Mode) -> Encoding:
        model = self.config.model
        settings = LayerSettings(
            model.width, mode.training, mode.rematerialise, mode.dtype, mode.axis_name
        )
        steps, embedding = VKNet(model.streams, settings, name="encoder")(inputs)
        return Encoding(steps, steps, embedding)

    def apply_head(
        self, embedding: Float[Array, "batch size"], head: Head, name: str, mode: Mode
    ) -> HeadLogits:
        model = self.config.model
        if head.multi_label or not model.ensemble:
            return super().apply_head(embedding, head, name, mode)
        streams = STREAMS[model.streams]
        features = dict(zip(streams, jnp.split(embedding, len(streams), axis=-1), strict=True))
        member_logits = [
            nn.Dense(head.class_count, name=f"{name}_{member}")(
                jnp.hstack([features[stream] for stream in member_streams])
            )
            for member, member_streams in get_classifier_streams(model.streams).items()
        ]
        members = jnp.stack(member_logits, axis=1)
        return HeadLogits(nn.logsumexp(nn.log_softmax(members[:, -3:]), axis=1), members)

    def initialise_variables(self, variables: Variables, seed: int) -> Variables:
        return variables | {"params": initialise_kernels(variables["params"], seed)}

    def list_parent_modules(self, name: str) -> list[str]:
        """A new stream starts as the long stream of its modality, or as the long video stream."""
        long_stream_name = re.sub(r"_l(?=_|$)", "_h", name)
        return [name, long_stream_name, re.sub(r"^kp_h$", "rgb_h", long_stream_name)]


class VKNet(nn.Module):
    """Parameter groups: one for each stream, and `<source>_to_<target>_<stage>` for a lateral."""

    streams: str
    settings: LayerSettings

    @nn.compact
    def __call__(
        self, window: Window
    ) -> tuple[Float[Array, "batch steps size"], Float[Array, "batch size"]]:
        """The streams' features side by side: at each step, and pooled."""
        streams = {name: S3D(self.settings, name=name) for name in STREAMS[self.streams]}
        x: dict[str, Any] = {
            name: _get_stream_input(name, window, self.settings) for name in streams
        }
        for stage_index, stage in enumerate(STAGES):
            x = {name: stream(x[name], stage) for name, stream in streams.items()}
            for shape, pairs in _LATERAL_STEPS if stage != STAGES[-1] else ():
                for fine, coarse in filter(set(x).issuperset, pairs):
                    size = x[fine].shape[-1]
                    dtype = self.settings.dtype
                    up = Conv3d(size, shape, 2, True, name=f"{coarse}_to_{fine}_{stage_index}")
                    down = Conv3d(size, shape, 2, name=f"{fine}_to_{coarse}_{stage_index}")
                    x[fine], x[coarse] = (
                        x[fine] + up(x[coarse], dtype),
                        x[coarse] + down(x[fine], dtype),
                    )

        steps = [volume.astype(jnp.float32).mean(axis=(2, 3)) for volume in x.values()]
        aligned = [y.repeat(steps[0].shape[1] // y.shape[1], axis=1) for y in steps]
        # The mean of neighbouring pairs, in which the first and the last step count half.
        pooled = [
            (y[:, 1:] + y[:, :-1]).mean(axis=1) / 2 if y.shape[1] > 1 else y[:, 0] for y in steps
        ]
        return jnp.concatenate(aligned, axis=-1), jnp.concatenate(pooled, axis=-1)


def _get_stream_input(name: str, window: Window, settings: LayerSettings) -> Volume | Profiles:
    _, time, size = window.frames.shape[:3]
    x = jnp.asarray(window.frames if name.startswith("rgb") else window.points)
    if name.endswith("_l"):
        x = jax.vmap(lambda x, offset: lax.dynamic_slice_in_dim(x, offset, time // 2))(
            x, window.offset
        )
    if name.startswith("rgb"):  # The release's weights expect BGR.
        return (x[..., ::-1] / 127.5 - 1).astype(settings.dtype)
    top, left, height, width = window.crop.T[..., None, None, None]
    rows = compute_gaussian_profiles(x[..., 1], top, height, size // 2) * x[..., 2:]
    return rows, compute_gaussian_profiles(x[..., 0], left, width, size // 2)
