"""`Modality`: how a clip becomes the input of a backbone."""

import abc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt8
from ml_collections import ConfigDict

from sldisent.data.clips import Clip, render_full_clip
from sldisent.data.store import Store
from sldisent.data.views import View
from sldisent.errors import UserError, format_truncated_list
from sldisent.io.parallel import get_input_thread_count, map_with_prefetch
from sldisent.io.progress import create_progress_bar
from sldisent.io.video import Video
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.laterality import correct_laterality
from sldisent.modalities.hand_poses import HandPoses

type Examples = Any  # A pytree of one modality's examples, stacked along a leading batch axis.

TEMPORAL_OVERSAMPLING = 1.5  # Frames in a training example for each frame that the network reads.
_MAX_BATCH_SIZE = 8
_MAX_BATCH_PIXELS = 1 << 21  # A larger clip saturates a device by itself.


@dataclass(frozen=True)
class Modality[Example](abc.ABC):
    """Preprocessing and augmentation for one kind of input, shared by training and inference.

    Attributes:
        config: Only the settings in `config_keys`.
        view: The view of the stored clips, or None to read videos uncompressed.
    """

    config: ConfigDict
    view: View | None

    config_keys: ClassVar[frozenset[str]]
    input_names: ClassVar[tuple[str, ...]]  # The names of an example's arrays in an export.
    prepare_options: ClassVar[str] = "--view cues"  # They produce a store with keypoints.
    requires_frames: ClassVar[bool] = True
    uses_confidence: ClassVar[bool] = True  # If false, every point that is not missing counts.
    window_counts: ClassVar[tuple[int, ...]] = (1,)

    @property
    @abc.abstractmethod
    def body_parts(self) -> tuple[str, ...]:
        """The body parts whose keypoints are read."""

    @property
    def requires_keypoints(self) -> bool:
        """Whether a clip needs keypoints."""
        return bool(self.body_parts)

    @property
    def inactive_keys(self) -> frozenset[str]:
        """Those `config_keys` that have no effect with this `view`."""
        return frozenset()

    @property
    def has_pose_targets(self) -> bool:
        """Whether training examples have the targets of `loss.pose`."""
        return False

    @property
    def max_batch_size(self) -> int:
        """The number of examples in an inference batch on a CPU."""
        pixel_count = self.config.data.frames * self.config.data.size**2
        return min(_MAX_BATCH_SIZE, _MAX_BATCH_PIXELS // pixel_count)

    @abc.abstractmethod
    def get_example_spec(self) -> Example:
        """Return an inference example whose leaves are `jax.ShapeDtypeStruct`s."""

    @abc.abstractmethod
    def preprocess_clip(self, clip: Clip, window_count: int = 1) -> list[Example]:
        """Return the `window_count` examples of `clip` whose probabilities are averaged."""

    def preprocess_video(
        self, video: Video, keypoints: Keypoints | None, window_count: int = 1
    ) -> list[Example]:
        """Return `preprocess_clip` of `video` and `keypoints`, as a store would hold them."""
        assert self.view is not None
        return self.preprocess_clip(render_full_clip(video, keypoints, self.view), window_count)

    def preprocess_training_clip(self, clip: Clip) -> Any:
        """Return a training example of `clip`, with the margins that `augment_example` needs.

        It has a fixed shape and involves no randomness, so it can be cached.
        """
        return self.preprocess_clip(clip)[0]

    def augment_example(self, example: Any, key: PRNGKeyArray | None) -> Any:
        """Return the network input for `example`, on the device.

        With `key`, `example` is from `preprocess_training_clip`. Without it, `example` is from
        `preprocess_clip`, and the result is deterministic.
        """
        return example

    def sample_pose_targets(self, example: Any, key: PRNGKeyArray) -> HandPoses:
        """Return the poses in `augment_example(example, key)`, if `has_pose_targets`."""
        raise NotImplementedError

    def get_frames(self, example: Example) -> UInt8[np.ndarray, "time size size 3"]:
        """Return the RGB frames in `example`, if `requires_frames`."""
        raise NotImplementedError

    def occlude_example(self, example: Example, mask: Float[Array, "time size size"]) -> Example:
        """Return `example` with the content under `mask` hidden, if `requires_frames`."""
        raise NotImplementedError

    def check_store(self, store: Store) -> None:
        """Raise `UserError` if `store` lacks data that this modality reads."""
        rows = [entry.row for entry in store.list_entries() if not entry.video]
        if rows and self.requires_frames:
            raise UserError(
                f"{store.path}: the backbone needs video frames, and rows "
                f"{format_truncated_list(rows)} have only keypoints. Add their videos to the "
                "corpus, or use the skeleton backbone"
            )
        rows = [entry.row for entry in store.list_entries() if not entry.has_keypoints]
        if rows and self.requires_keypoints:
            raise UserError(
                f"{store.path}: the backbone needs keypoints, and rows "
                f"{format_truncated_list(rows)} have none. Prepare the corpus with "
                f"{self.prepare_options}"
            )

    def iterate_examples(
        self,
        store: Store,
        split: str,
        *,
        window_count: int = 1,
        start_index: int = 0,
        prefetch_count: int = 0,
        show_progress: bool = False,
    ) -> Iterator[list[Example]]:
        """Yield `preprocess_clip` of each clip of `split` in `store`, from `start_index` on."""
        read_examples = store.map_clips(
            split, lambda clip: self.preprocess_clip(clip, window_count)
        )
        clip_count = len(store.split(split))
        indices = range(start_index, clip_count)
        thread_count = get_input_thread_count()
        with (
            map_with_prefetch(read_examples, indices, thread_count, prefetch_count) as results,
            create_progress_bar(
                split, clip_count, "clip", done=start_index, show=show_progress
            ) as bar,
        ):
            for examples in results:
                yield examples
                bar.update()


def correct_clip_laterality(clip: Clip) -> Clip:
    """Correct the keypoints of `clip`, which a released store holds as in their source file."""
    return replace(clip, keypoints=correct_laterality(clip.keypoints))
