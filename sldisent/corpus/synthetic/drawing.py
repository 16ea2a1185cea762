"""Render synthetic signers, who vary in appearance, position, speed and handedness."""

from dataclasses import dataclass

import cv2
import numpy as np
from jaxtyping import Float, UInt8

from sldisent.corpus.synthetic.motion import HEAD, Sign, generate_sign_poses, mirror_points
from sldisent.io.video import Frame
from sldisent.keypoints.files import Keypoints
from sldisent.keypoints.wholebody import ELBOWS, HANDS, SHOULDERS, WRISTS

FPS = 25
SIZE = 160
_SUBPIXEL_BITS = 4
_SKINS = np.array([(250, 214, 184), (130, 84, 56)])

type Colour = list[float]


@dataclass(frozen=True)
class Signer:
    """A drawn person. `width` (of the shoulders) and `neck` are in pixels."""

    skin: Colour
    shirt: Colour
    hair: Colour
    background: Frame
    width: float
    neck: Float[np.ndarray, " 2"]
    duration_seconds: float
    left_handed: bool

    @classmethod
    def sample_random(cls, rng: np.random.Generator, left_handed: bool) -> "Signer":
        """Return a signer whose attributes are sampled from `rng`."""
        patches = np.clip(rng.uniform(50, 220, 3) + rng.normal(0, 25, (4, 4, 3)), 0, 255).astype(
            np.uint8
        )
        return cls(
            skin=(_SKINS[0] + rng.random() * (_SKINS[1] - _SKINS[0])).tolist(),
            shirt=rng.uniform(10, (120, 150, 200)).tolist(),
            hair=(rng.uniform(0.1, 1) * np.array([150, 110, 60])).tolist(),
            background=cv2.resize(patches, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC),
            width=SIZE * rng.uniform(0.29, 0.35),
            neck=SIZE * (np.array([0.5, 0.5]) + rng.uniform(-0.03, 0.03, 2)),
            duration_seconds=rng.uniform(1.0, 1.6),
            left_handed=left_handed,
        )

    def render_clip(
        self, sign: Sign, rng: np.random.Generator
    ) -> tuple[UInt8[np.ndarray, "frames size size 3"], Keypoints]:
        """Return frames and keypoints for `sign`. Points outside the frame are marked missing."""
        points = generate_sign_poses(
            sign, round(FPS * self.duration_seconds * rng.uniform(0.9, 1.1)), rng
        )
        points = self.neck + self.width * (mirror_points(points) if self.left_handed else points)
        visible = ((points >= 0) & (points < SIZE)).all(axis=-1, keepdims=True)
        keypoints = np.concatenate([np.where(visible, points, 0), visible], axis=-1).astype(
            np.float32
        )
        return np.stack([self._render_frame(pose) for pose in points]), keypoints

    def _render_frame(self, pose: Float[np.ndarray, "133 2"]) -> Frame:
        frame = self.background.copy()

        def draw_stroke(
            points: np.ndarray, thickness: float, colour: Colour, shade: float = 1.0
        ) -> None:
            path = np.round(np.vstack([points, points[-1:]]) * 2**_SUBPIXEL_BITS).astype(np.int32)
            shaded = [shade * channel for channel in colour]
            cv2.polylines(
                frame,
                [path],
                False,
                shaded,
                max(1, round(thickness * self.width)),
                cv2.LINE_AA,
                _SUBPIXEL_BITS,
            )

        def convert_to_pixels(*offsets: tuple[float, float] | np.ndarray) -> np.ndarray:
            return self.neck + self.width * np.array(offsets)

        draw_stroke(convert_to_pixels((0, -0.4), (0, 0)), 0.22, self.skin, 0.8)
        draw_stroke(convert_to_pixels((0, 0.4), (0, 2)), 0.95, self.shirt)
        draw_stroke(pose[list(SHOULDERS)], 0.24, self.shirt)
        draw_stroke(convert_to_pixels(HEAD - (0, 0.1)), 0.64, self.hair)
        draw_stroke(convert_to_pixels(HEAD, HEAD + np.array([0, 0.08])), 0.54, self.skin, 0.9)
        draw_stroke(
            convert_to_pixels(*(HEAD + np.array([(-0.07, 0.18), (0.07, 0.18)]))),
            0.03,
            self.skin,
            0.5,
        )
        for eye in (1, 2):
            draw_stroke(pose[[eye]], 0.06, self.hair, 0.3)
        for side in (0, 1):
            draw_stroke(pose[[SHOULDERS[side], ELBOWS[side], WRISTS[side]]], 0.2, self.shirt, 0.75)
            hand = pose[HANDS[side]]
            fingers = hand[1:].reshape(5, 4, 2)
            # A dark outline separates the hand from the face.
            for outline, shade in ((0.04, 0.35), (0.0, 1.0)):
                draw_stroke(
                    np.stack([hand[0], fingers[2, 0]]).mean(axis=0, keepdims=True),
                    0.22 + outline,
                    self.skin,
                    shade,
                )
                for finger in fingers:
                    draw_stroke(finger, 0.05 + outline, self.skin, shade)
        return frame
