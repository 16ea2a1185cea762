"""Training on several hosts. They share the run directory, and only the first writes to it."""

import jax
from jax.experimental import multihost_utils

from sldisent.errors import UserError
from sldisent.runs.runtime import configure_process


def join_hosts(
    coordinator: str | None = None, hosts: int | None = None, host_id: int | None = None
) -> None:
    """Connect to the other hosts. Call it on each, before `train` and any other use of JAX.

    Args:
        coordinator: The first host's ADDRESS:PORT. Slurm and TPU pods need none of the three.
        hosts: The number of processes.
        host_id: The index of this process, from 0.
    """
    shared_cache = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    configure_process()
    # Only the first host writes the cache, so it must be shared, or hosts would compile unevenly.
    jax.config.update("jax_compilation_cache_dir", shared_cache)
    # The preemption service catches SIGTERM, and the process would then keep running.
    jax.config.update("jax_enable_preemption_service", False)
    is_provided = [value is not None for value in (coordinator, hosts, host_id)]
    if any(is_provided) and not all(is_provided):
        raise UserError("give the coordinator, the number of hosts and this host's id, or none")
    try:
        jax.distributed.initialize(
            coordinator,
            hosts,
            host_id,
            cluster_detection_method="deactivate" if coordinator else None,
            coordinator_bind_address=coordinator,  # Not on every interface.
        )
    except (ValueError, RuntimeError) as error:
        raise UserError(f"cannot join the other hosts: {error}") from error


def is_first_host() -> bool:
    """Return whether this process validates and writes."""
    return jax.process_index() == 0


def wait_for_hosts(barrier_name: str) -> None:
    """Block until every host reaches the barrier `barrier_name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(barrier_name)


def is_true_on_all_hosts(condition: bool) -> bool:
    """Return whether `condition` holds on every host. All hosts must make the call."""
    if jax.process_count() == 1:
        return condition
    return bool(multihost_utils.process_allgather(condition).all())
