"""Synthetic signers: drawn figures whose signs, appearance and keypoints are known."""
