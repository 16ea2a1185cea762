"""`train`: the loop around the step, with validation, checkpoints and resuming."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.io.documents import lock_directory
from sldisent.io.progress import create_progress_bar
from sldisent.io.remote import fetch_directory, open_output_directory
from sldisent.runs.checkpoints import Checkpoints, Progress
from sldisent.runs.history import warn_about_stalled_heads
from sldisent.runs.metadata import Run
from sldisent.runs.runtime import configure_process
from sldisent.training.devices import DeviceGroup
from sldisent.training.examples import ExampleReader, create_clip_reader, create_feature_reader
from sldisent.training.hosts import is_first_host, wait_for_hosts
from sldisent.training.metrics_writer import MetricsWriter
from sldisent.training.plan import compute_validation_interval, plan_run
from sldisent.training.runner import TrainStepRunner
from sldisent.training.sources import ExampleSource, create_source
from sldisent.training.start import load_initial_state
from sldisent.training.validation import (
    can_validate,
    fit_rejection_threshold,
    fit_temperatures,
    record_validation,
)

logger = logging.getLogger(__name__)

_BATCH_STATS_CLIP_COUNT = 128


def train(
    config: str | PathLike | ConfigDict,
    data: str | PathLike,
    workdir: str | PathLike,
    overrides: Mapping[str, Any] | None = None,
) -> Progress:
    """Train in `workdir`, or resume there. A finished run is left as it is.

    Args:
        config: A shipped config's name, a Python file, either with ":variant", or a ConfigDict.
        data: A store made by `prepare`.
        workdir: The run directory.
        overrides: Settings by dotted key, such as `{"train.steps": 100}`.
    """
    configure_process()
    store = Store.open(data)
    if is_first_host():
        with open_output_directory(workdir) as run_directory:
            run, store = plan_run(config, overrides or {}, store, run_directory)
            progress = _train_run(run, store)
            warn_about_stalled_heads(run)
            return progress
    _train_run(*plan_run(config, overrides or {}, store, fetch_directory(workdir)))
    return Checkpoints(fetch_directory(workdir)).read_progress()  # Only the first host validates.


def _train_run(run: Run, store: Store) -> Progress:
    run.check_directory()
    if run.config.model.freeze and jax.process_count() > 1:
        raise UserError("config.model.freeze=True supports only one host")
    with lock_directory(run.path) if is_first_host() else nullcontext():
        checkpoints = Checkpoints(run.path)
        progress = _read_resumable_progress(run, checkpoints)
        checkpoints.verify(progress)
        if progress.step == run.steps:
            checkpoints.prune(progress)
            logger.info("%s is already finished", run.path)
            return progress
        state = load_initial_state(run, checkpoints, progress.step)
        group = DeviceGroup(run.config)
        reader = None if run.config.model.freeze else create_clip_reader(run, store)
        wait_for_hosts(f"resume at {progress.step}")  # Fails if their steps differ.
        checkpoints.prune(progress)  # Only now that the optimizer state is also verified.
        if is_first_host():
            run.write()
        reader = reader or create_feature_reader(run, store, checkpoints, state.variables)
        with _wrap_device_errors(run):
            source = create_source(run, store, reader.read_example, group)
        step_runner = TrainStepRunner(
            state, run.build_network(), run.config, run.steps, group, source.dispatch_size
        )
        del state  # `step_runner` has a copy on the devices.
        devices = group.devices
        device_summary = f"{len(devices)} x {devices[0].device_kind} in {step_runner.precision}"
        verb = "Resuming" if progress.step else "Starting"
        logger.info(
            "%s %s at step %d of %d, on %s",
            verb,
            run.path,
            progress.step,
            run.steps,
            device_summary,
        )
        metrics_writer = (
            closing(MetricsWriter(run.path, progress.step)) if is_first_host() else nullcontext()
        )
        with metrics_writer as open_writer, _wrap_device_errors(run):
            return _run_training_loop(
                run, store, step_runner, reader, source, open_writer, checkpoints, progress
            )


def _read_resumable_progress(run: Run, checkpoints: Checkpoints) -> Progress:
    """Return the latest progress, without a best checkpoint that the user has removed."""
    progress = checkpoints.read_progress()
    if 0 < progress.step < run.steps and progress.best_step not in checkpoints.list_steps():
        logger.warning(
            "%s: the best checkpoint (step %d) is missing; selecting the best of the later steps",
            run.path,
            progress.best_step,
        )
        return replace(progress, best_step=progress.step, best_score=None)
    return progress


def _run_training_loop(
    run: Run,
    store: Store,
    step_runner: TrainStepRunner,
    reader: ExampleReader,
    source: ExampleSource,
    metrics_writer: MetricsWriter | None,
    checkpoints: Checkpoints,
    progress: Progress,
) -> Progress:
    """Train from `progress` on. Only the first host has a `metrics_writer` and validates."""
    has_validation = can_validate(run, store)
    save_every = run.config.train.checkpoint_every
    validate_every = compute_validation_interval(run.config, store)
    stop_steps = {*range(0, run.steps, save_every), *range(0, run.steps, validate_every), run.steps}
    boundaries = [progress.step, *sorted(step for step in stop_steps if step > progress.step)]

    with (
        source.open_blocks(boundaries) as blocks,
        create_progress_bar(
            "train", run.steps, "step", done=progress.step, show=bool(metrics_writer)
        ) as bar,
    ):
        for stop_step in boundaries[1:]:
            updates = step_runner.run_steps(blocks, stop_step)
            for step, metrics in enumerate(updates, progress.step + 1):
                if not math.isfinite(metrics["loss"]):
                    raise _create_divergence_error(run, "loss is", step, progress)
                if metrics_writer:
                    metrics_writer.write(step, "train", metrics)
                bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
                bar.update()

            state = step_runner.fetch_state()
            score = None
            head_temperatures = progress.temperatures  # Kept if this step is not validated.
            threshold = progress.rejection_threshold
            if run.backbone.recomputes_batch_stats and not run.config.model.freeze:
                batch_count = min(
                    run.steps, math.ceil(_BATCH_STATS_CLIP_COUNT / run.config.train.batch_size)
                )
                with source.open_blocks((0, batch_count)) as first_blocks:
                    state.variables.update(step_runner.recompute_batch_stats(first_blocks))
            if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
                raise _create_divergence_error(run, "weights are", stop_step, progress)
            if (
                metrics_writer
                and has_validation
                and (stop_step % validate_every == 0 or stop_step == run.steps)
            ):
                with bar.external_write_mode():
                    probabilities = reader.classify_val(state.variables)
                    score = record_validation(run, store, probabilities, stop_step, metrics_writer)
                head_temperatures = fit_temperatures(run, store, probabilities)
                threshold = fit_rejection_threshold(run, store, probabilities, head_temperatures)
            progress = replace(
                progress.advance_to(stop_step, score),
                temperatures=head_temperatures,
                rejection_threshold=threshold,
            )
            if metrics_writer:
                metrics_writer.sync()
            wait_for_hosts(f"validated {stop_step}")  # Orbax's barrier times out in 5 minutes.
            checkpoints.save(progress, variables=state.variables, optimizer=state.optimizer)
            wait_for_hosts(f"saved {stop_step}")
    return progress


@contextmanager
def _wrap_device_errors(run: Run) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            hint = (
                "Try --config.train.cache_fraction=0, or --config.train.accumulate=4 in a new "
                "directory"
            )
            raise UserError(f"{run.path}: the device is out of memory. {hint}") from error
        if jax.process_count() > 1:
            raise UserError(
                f"{run.path}: another host may have stopped ({str(error)[:200]}). Start all of "
                "them again to resume"
            ) from error
        raise


def _create_divergence_error(run: Run, subject: str, step: int, progress: Progress) -> UserError:
    checkpoint_status = (
        f"The checkpoint of step {progress.step} is kept"
        if progress.step
        else "There is no checkpoint yet"
    )
    return UserError(
        f"{run.path}: the {subject} not finite at step {step}. {checkpoint_status}. "
        "Try a lower optimizer.learning_rate, or optimizer.clip_norm, in a new directory"
    )
