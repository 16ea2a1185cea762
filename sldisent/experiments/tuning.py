"""Bayesian optimisation of settings, with Optuna's tree-structured Parzen estimator."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sldisent.config.settings import default_config, flatten_config
from sldisent.errors import UserError
from sldisent.experiments.design import Overrides
from sldisent.io.storage_errors import StorageError

logger = logging.getLogger(__name__)

HEAD_WEIGHTS = "loss.head_weights"
_MAX_RANDOM_TRIALS = 10


def tune_hyperparameters(
    search_space: Mapping[str, str],
    heads: Sequence[str],
    trials: int,
    score: Callable[[Overrides], float],
) -> list[tuple[Overrides, float]]:
    """Maximise `score` over `search_space`, and return the successful trials, best first.

    The sampler is seeded, so a second call suggests the same settings, which resumes the search.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(
        seed=0, n_startup_trials=min(_MAX_RANDOM_TRIALS, trials // 3 + 1)
    )
    study = optuna.create_study(direction="maximize", sampler=sampler)
    results = []
    for trial_number in range(1, trials + 1):
        trial = study.ask()
        settings = {
            key: _suggest_value(trial, key, range_spec, heads)
            for key, range_spec in search_space.items()
        }
        try:
            value = score(settings)
        except StorageError:
            raise
        except UserError as error:  # Such as a learning rate at which training diverges.
            logger.warning("Trial %d failed: %s", trial_number, error)
            study.tell(trial, 0.0)
            continue
        logger.info("Trial %d of %d: %.1f%% with %s", trial_number, trials, 100 * value, settings)
        study.tell(trial, value)
        results.append((settings, value))
    if not results:
        raise UserError(f"all {trials} trials failed")
    return sorted(results, key=lambda result: -result[1])


def _suggest_value(trial: Any, key: str, range_spec: str, heads: Sequence[str]) -> Any:
    if key == HEAD_WEIGHTS and not range_spec:
        # Normalised exponential draws are uniform on the simplex.
        draws = {head: -math.log(trial.suggest_float(head, 1e-6, 1 - 1e-6)) for head in heads}
        return tuple(f"{head}={draw / sum(draws.values()):.6f}" for head, draw in draws.items())
    if "," in range_spec:
        return trial.suggest_categorical(key, range_spec.split(","))
    try:
        low, high, *scale = range_spec.split(":")
        log = {(): False, ("log",): True}[tuple(scale)]
        if isinstance(flatten_config(default_config()).get(key), int):
            return trial.suggest_int(key, int(low), int(high), log=log)
        return float(f"{trial.suggest_float(key, float(low), float(high), log=log):.4g}")
    except (ValueError, KeyError):
        raise UserError(
            f"to tune {key}, give LOW:HIGH, LOW:HIGH:log or choices joined by commas, "
            f"not {range_spec!r}"
        ) from None
