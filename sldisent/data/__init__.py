"""The store and its records."""
