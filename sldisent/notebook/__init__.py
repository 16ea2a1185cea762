"""Support for notebooks: repeatable commands, and their results as IPython output."""

from sldisent.notebook.display import (
    show_clips,
    show_figure,
    show_file,
    show_prediction,
    show_scores,
)
from sldisent.notebook.workspace import Workspace

__all__ = ["Workspace", "show_clips", "show_figure", "show_file", "show_prediction", "show_scores"]
