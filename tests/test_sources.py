import subprocess
import sys

import jax
import numpy as np
import pytest
from conftest import TINY

from sldisent.models.network import initialise_variables
from sldisent.training.batches import BatchSampler, select_batch
from sldisent.training.devices import DeviceGroup
from sldisent.training.examples import create_clip_reader
from sldisent.training.plan import plan_run
from sldisent.training.runner import TrainStepRunner
from sldisent.training.sources import DeviceCache, StreamingSource, create_source
from sldisent.training.step import create_train_state


def create_test_source(store, path, overrides, device_count=1, read_example=None):
    run, store = plan_run("shallow", TINY | overrides, store, path)
    group = DeviceGroup(run.config, jax.devices("cpu")[:device_count])
    read_example = read_example or create_clip_reader(run, store).read_example
    return run, group, create_source(run, store, read_example, group)


@pytest.mark.parametrize(("device_count", "accumulate"), [(1, 1), (4, 2)])
@pytest.mark.parametrize("cache_fraction", [0, 0.25])
def test_sources_yield_sampled_clips(store, tmp_path, device_count, accumulate, cache_fraction):
    overrides = {"train.accumulate": accumulate, "train.cache_fraction": cache_fraction}
    run, group, source = create_test_source(
        store, tmp_path, overrides, device_count, lambda index: np.full(3, index, np.uint8)
    )
    assert isinstance(source, DeviceCache if cache_fraction else StreamingSource)
    select = group.compile_function(
        lambda block, step: select_batch(block, step, accumulate, group.axis_name)
    )
    actual = []
    with source.open_blocks((2, 5, 12)) as blocks:
        for steps, block in blocks:
            assert not steps.start < 5 < steps.stop
            for step in steps:
                batch = select(block, group.replicate_tree(np.int32(step)))
                values = np.reshape(
                    [batch.inputs[..., 0], batch.noise], (2, device_count, accumulate, -1)
                )
                actual.append(values.swapaxes(1, 2).reshape(2, -1))
    numbers = np.arange(len(store.split("train")))
    expected = BatchSampler(run.config, {"gloss": numbers}, numbers).draw_batches(range(2, 12))
    np.testing.assert_array_equal(np.swapaxes(actual, 0, 1), expected)


def test_cached_steps_equal_streamed_steps_without_host_transfers(store, tmp_path):
    def train_with_cache(fraction, transfer_guard):
        run, group, source = create_test_source(store, tmp_path, {"train.cache_fraction": fraction})
        network = run.build_network()
        state = create_train_state(initialise_variables(network, 0), run.config, run.steps)
        dispatch_size = min(5, source.dispatch_size)
        runner = TrainStepRunner(state, network, run.config, run.steps, group, dispatch_size)
        with source.open_blocks((0, 12)) as blocks:
            loaded_blocks = iter(list(blocks)) if fraction else blocks
            with jax.transfer_guard_host_to_device(transfer_guard):
                rows = list(runner.run_steps(loaded_blocks, 12))
        # Their weighted sum, which is only logged, may be rounded differently in the two programs.
        return [(row["loss/head/gloss"], row["loss/pose"]) for row in rows], runner.fetch_state()

    expected = train_with_cache(0, "allow")
    actual = train_with_cache(0.25, "disallow_explicit")
    assert len(set(actual[0])) == 12
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def test_corpus_above_budget_or_read_once_is_streamed(store, tmp_path, monkeypatch):
    def get_source_type(overrides):
        return type(create_test_source(store, tmp_path, overrides, 1, lambda _: np.zeros(125))[2])

    required_bytes = 1000 * len(store.split("train"))
    monkeypatch.setattr("sldisent.training.sources.get_memory_size", lambda _: 4 * required_bytes)
    assert get_source_type({}) is DeviceCache
    assert get_source_type({"train.cache_fraction": 0.24}) is StreamingSource
    assert get_source_type({"train.steps": 1}) is StreamingSource


def test_worker_processes_run_from_script_without_main_guard(store, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import os
from pathlib import Path
from sldisent.data.store import Store
from sldisent.errors import UserError
from sldisent.training import loader

print("started")
loader.choose_process_count = lambda clip_count: 2
clips = Store.open(Path({str(store.path)!r})).clips("train")

def read_times(index):
    if index == 4:
        raise UserError("damaged")
    return clips[index].times, os.getpid()

with loader.load_in_parallel(read_times, range(5), 1) as results:
    times, process_ids = zip(*(next(results) for _ in range(4)))
    print(all((x == clips[i].times).all() for i, x in enumerate(times)))
    print(len(set(process_ids) - {{os.getpid()}}))
    try:
        next(results)
    except UserError as error:
        print(error)
""")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.stdout.splitlines() == ["started", "True", "2", "damaged"], result.stderr
