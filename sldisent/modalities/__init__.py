"""Conversion of a clip to the input of a backbone."""
