"""The COCO-WholeBody order, and the indices of other extractors' points.

MediaPipe's own environment imports this file too, so it needs nothing but the standard library.
"""

KEYPOINT_COUNT = 133
MIN_CONFIDENCE = 0.3  # A point with less confidence counts as missing.
MAX_NORMALISED_COORDINATE = 1.5  # Coordinates with a lower median are fractions, not pixels.
NOSE = 0
FACE = slice(0, 5)  # Nose, eyes and ears: every extractor gives these.
# Each pair is (left, right), as the signer would say.
SHOULDERS = (5, 6)
ELBOWS = (7, 8)
WRISTS = (9, 10)
HANDS = (slice(91, 112), slice(112, 133))
LIPS = slice(71, 91)
FACE_OUTLINE = slice(23, 91)

# The OpenPose index of each COCO-WholeBody point, by the size of the OpenPose body.
OPENPOSE_BODIES = {
    25: (0, 16, 15, 18, 17, 5, 2, 6, 3, 7, 4, 12, 9, 13, 10, 14, 11, 19, 20, 21, 22, 23, 24),
    18: (0, 15, 14, 17, 16, 5, 2, 6, 3, 7, 4, 11, 8, 12, 9, 13, 10),
}
MEDIAPIPE_BODY = (
    "NOSE",
    *(
        f"{side}_{part}"
        for part in ("EYE", "EAR", "SHOULDER", "ELBOW", "WRIST", "HIP", "KNEE", "ANKLE")
        for side in ("LEFT", "RIGHT")
    ),
)
# Points of MediaPipe's face mesh.
MEDIAPIPE_LIPS = (
    *(61, 40, 37, 0, 267, 270, 291, 321, 314, 17, 84, 91),
    *(78, 82, 13, 312, 308, 317, 14, 87),
)
MEDIAPIPE_FACE = (1, 386, 159, 454, 234)
