"""File formats, atomic writes and prefetching."""
