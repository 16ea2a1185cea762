"""`sweep`: variants x seeds x folds, and the table of their scores."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from sldisent.config.settings import needs_pairs
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.evaluation.comparison import compare_rows
from sldisent.experiments.cells import run_cell
from sldisent.experiments.design import Design, Overrides, create_signer_folds
from sldisent.experiments.tuning import tune_hyperparameters as search
from sldisent.io.documents import has_unrelated_files, lock_directory
from sldisent.io.remote import accept_output_url
from sldisent.reporting.table import SWEEP_FILENAME, Table
from sldisent.runs.history import find_stalled_heads
from sldisent.runs.metadata import METADATA_FILENAME, Run
from sldisent.runs.runtime import configure_process
from sldisent.training.signers import select_run_signers

logger = logging.getLogger(__name__)


@accept_output_url("workdir")
def sweep(
    config: str | PathLike,
    data: str | PathLike,
    workdir: str | PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    variants: Sequence[str] = (),
    seeds: Sequence[int] = (0, 1, 2),
    folds: int | str | None = None,
    splits: Sequence[str] = ("val", "test"),
    tune: Mapping[str, str] | None = None,
    trials: int | None = None,
    probe: bool = True,
) -> Table:
    """Train and score every variant, and write the table. Finished runs are reused.

    Args:
        config: A shipped config or a Python file. Its ROWS are the default variants.
        data: A store made by `prepare`.
        workdir: The output directory for the runs, table.md, table.csv and table.tex.
        overrides: Settings for all runs, by dotted key.
        variants: Such as "baseline" and "reversal+kl+loss.kl=0.3".
        seeds: The random seeds to train each variant with.
        folds: A number of groups of signers, or "signers" to leave each one out in turn.
        splits: The splits to score. With ("val",), the test signers are not used.
        tune: Settings to optimise on val, each "LOW:HIGH", "LOW:HIGH:log" or "A,B,C"; or "" for
            loss.head_weights on the simplex. The best trial of the first variant adds a row.
        trials: The number of tuning trials.
        probe: Whether to measure the signer probe.
    """
    configure_process()
    design = Design.from_config(str(config), variants)
    store = Store.open(data)
    directory = Path(workdir)
    common_overrides = dict(overrides or {})
    search_space = dict(tune or design.tune)
    fold_overrides = create_signer_folds(store, folds, "test" in splits)
    _check_arguments(common_overrides, seeds, splits, bool(search_space and folds))
    checked_overrides = common_overrides | {"seed": max(seeds)}
    configs = {
        variant: design.load_variant(variant, checked_overrides)
        for variant in itertools.chain(*design.rows.values())
    }
    # Reject a fold that would leak signers, or a row that lacks signers, before any training.
    variant_by_data = {repr(row_config.data): variant for variant, row_config in configs.items()}
    for variant, fold in itertools.product(variant_by_data.values(), fold_overrides):
        select_run_signers(design.load_variant(variant, checked_overrides | fold), store)
    if _needs_paired_rows(list(configs.values()), directory):
        common_overrides.setdefault("train.paired", True)

    def run_variant(
        variant: str, settings: Overrides, scored_splits: Sequence[str], with_probe: bool
    ) -> Any:
        source, variant_overrides = design.resolve_variant(variant, common_overrides)
        return run_cell(
            source,
            variant_overrides | settings,
            store.path,
            directory / "runs",
            scored_splits,
            with_probe,
        )

    first_variant = next(iter(design.rows.values()))[0]

    def compute_val_score(settings: Overrides) -> float:
        runs = [
            run_variant(first_variant, settings | fold | {"seed": seeds[0]}, ["val"], False)
            for fold in fold_overrides
        ]
        if not all(run["val"] for run in runs):
            raise UserError(f"{store.path}: has no val clips to tune on")
        heads = [head for run in runs for head in run["val"]["scores"]["heads"].values()]
        return float(np.mean([head["micro_f1"] for head in heads if head["clips"]]))

    _check_sweep_directory(directory, store)
    with lock_directory(directory):
        if not (directory / SWEEP_FILENAME).exists():
            Table(data_fingerprint=store.fingerprint).save(directory)
        rows: dict[str, tuple[Sequence[str], Overrides]]
        rows = {name: (row_variants, {}) for name, row_variants in design.rows.items()}
        tuning_footnotes = []
        if search_space:
            heads = design.load_variant(first_variant, common_overrides).model.heads
            (best_settings, _), *_ = search(
                search_space, heads, trials or design.trials, compute_val_score
            )
            rows["tuned"] = ([first_variant], best_settings)
            tuning_footnotes = [
                f"tuned: {first_variant} with {_format_settings(best_settings)}, selected on val, "
                "so its val score is optimistic."
            ]
        results: dict[str, list[list[Any]]] = {name: [] for name in rows}
        # Seed by seed, so that an interrupted sweep has every row.
        for seed, (name, (row_variants, settings)) in itertools.product(seeds, rows.items()):
            logger.info("Row %s, seed %d", name, seed)
            results[name].append(
                [
                    run_variant(variant, settings | fold | {"seed": seed}, splits, probe)
                    for variant, fold in itertools.product(row_variants, fold_overrides)
                ]
            )
        figures, footnotes = compare_rows(results, splits, design.against)
        runs = {
            name: [f"runs/{run['run']}" for run in by_seed[0]] for name, by_seed in results.items()
        }
        footnotes += _describe_stalled_runs(results, directory)
        if folds:
            footnotes.insert(0, f"Each seed pools {len(fold_overrides)} folds of signers.")
        table = Table(
            store.fingerprint, figures, list(design.columns), [*footnotes, *tuning_footnotes], runs
        )
        table.save(directory)
    return table


def _describe_stalled_runs(results: Mapping[str, list[list[Any]]], directory: Path) -> list[str]:
    """Return a footnote that counts each row's runs with a head near chance, if there are any."""
    descriptions = []
    for name, seed_results in results.items():
        paths = [directory / "runs" / run["run"] for run in itertools.chain(*seed_results)]
        if count := sum(bool(find_stalled_heads(Run.open(path))) for path in paths):
            descriptions.append(f"{name} ({count} of {len(paths)} runs)")
    if not descriptions:
        return []
    return [f"Stalled, that is, near chance on the training clips: {', '.join(descriptions)}."]


def _needs_paired_rows(configs: Sequence[ConfigDict], directory: Path) -> bool:
    """Return whether to set `train.paired`, because only some of `configs` would draw pairs.

    A sweep in `directory` that has trained such rows without that setting continues without it.
    """
    for path in directory.glob(f"runs/*/{METADATA_FILENAME}"):
        existing = Run.open(path.parent).config
        if needs_pairs(existing) and not existing.train.paired:
            return False
    return len({config.train.paired or needs_pairs(config) for config in configs}) > 1


def _format_settings(settings: Overrides) -> str:
    return ", ".join(
        f"{key}={','.join(value) if isinstance(value, tuple) else value}"
        for key, value in settings.items()
    )


def _check_arguments(
    common_overrides: Overrides, seeds: Sequence[int], splits: Sequence[str], tunes_on_folds: bool
) -> None:
    if not seeds or len(set(seeds)) < len(seeds) or "seed" in common_overrides:
        raise UserError("a sweep takes its seeds from --seeds, each once")
    if not splits or not {*splits} <= {"val", "test"}:
        raise UserError(f"the splits must be val, test or both, not {list(splits)}")
    if tunes_on_folds and "test" in splits:
        raise UserError(
            "one fold's val signers are another's test signers, so tuning on folds needs "
            "--splits val"
        )


def _check_sweep_directory(directory: Path, store: Store) -> None:
    if (directory / SWEEP_FILENAME).exists():
        if Table.open(directory).data_fingerprint != store.fingerprint:
            raise UserError(
                f"{directory / SWEEP_FILENAME}: describes a sweep on other data than {store.path}; "
                "choose a new directory"
            )
    elif run_paths := sorted(
        directory.glob(f"runs/*/{METADATA_FILENAME}")
    ):  # sweep.json is then rebuilt.
        for path in run_paths:
            if Run.open(path.parent).data_fingerprint != store.fingerprint:
                raise UserError(
                    f"{path}: describes a run on other data than {store.path}; choose a new "
                    "directory"
                )
    elif has_unrelated_files(directory, SWEEP_FILENAME):
        raise UserError(
            f"{directory}: exists and is not a sweep directory (it has no {SWEEP_FILENAME}); "
            "choose a new or empty one"
        )
