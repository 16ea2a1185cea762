"""Detection of the start and end of each sign in a sequence of keypoints."""
