"""Annotation of whole recordings."""
