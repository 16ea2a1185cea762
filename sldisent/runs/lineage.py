"""What a run that is derived from another one inherits from it."""

from typing import Any

from sldisent.data.store import Store
from sldisent.data.views import View
from sldisent.models.backbones.plugins import parse_plugin_reference
from sldisent.runs.leakage import find_seen_signers, load_seen_segments
from sldisent.runs.metadata import ParentRun, Run


def build_parent_run(run: Run, settings: dict[str, Any], store: Store | None = None) -> ParentRun:
    """Return the history of `run` and its own parents, for a child run that inherits `settings`.

    The signers include the ids that `store` gives to them.
    """
    store = store or Store(run.path, View("full", 64), {}, [], "", False, {})
    if plugin := parse_plugin_reference(run.config.model.backbone, run.path):
        settings = settings | {"model.backbone": str(plugin)}  # The parent run's copy of the file.
    return ParentRun(
        settings=settings,
        signers={split: sorted(names) for split, names in find_seen_signers(run, store).items()},
        signs=run.get_seen_signs(),
        clips=sorted({*run.clips, *(run.parent_run.clips if run.parent_run else [])}),
        segments=load_seen_segments(run, store),
    )
