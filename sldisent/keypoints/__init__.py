"""Extracting, reading and interpreting keypoints."""
