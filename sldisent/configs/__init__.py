"""The shipped configs. Each file defines `get_config(variant)`."""
