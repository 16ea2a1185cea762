"""Numerical operators, with faster CPU implementations behind the same interface."""
