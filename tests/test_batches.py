import networkx
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sldisent.config.loading import load_config
from sldisent.training.batches import BatchSampler
from sldisent.training.pairs import draw_paired_order


@given(
    clips=st.lists(st.tuples(st.integers(-1, 2), st.integers(-1, 3)), min_size=1, max_size=30),
    seed=st.integers(0, 99),
)
def test_epoch_covers_all_clips_with_maximum_matching(clips, seed):
    labels, signers = np.array(clips).T

    def is_valid_pair(i, j):
        return (
            labels[i] == labels[j] >= 0
            and signers[i] != signers[j]
            and min(signers[i], signers[j]) >= 0
        )

    order = draw_paired_order(labels, signers, np.random.default_rng(seed))

    assert set(order) == set(range(len(clips)))
    assert len(order) == len(clips) + len(clips) % 2
    graph = networkx.Graph(
        [(i, j) for i in range(len(clips)) for j in range(i) if is_valid_pair(i, j)]
    )
    expected_pair_count = len(networkx.max_weight_matching(graph))
    assert (
        expected_pair_count
        <= sum(is_valid_pair(i, j) for i, j in order.reshape(-1, 2))
        <= expected_pair_count + len(clips) % 2
    )


def test_partners_change_between_epochs():
    labels, signers = np.zeros(6, int), np.arange(6)
    orders = [
        draw_paired_order(labels, signers, np.random.default_rng(epoch)) for epoch in range(30)
    ]
    assert (
        len({frozenset(pair) for order in orders for pair in order.reshape(-1, 2).tolist()}) == 15
    )


@given(clip_count=st.integers(5, 30), batch_size=st.integers(1, 40), start=st.integers(0, 59))
def test_batches_depend_only_on_seed_and_step(clip_count, batch_size, start):
    numbers = np.arange(clip_count)

    def draw_batches(seed, steps):
        config = load_config("shallow", {"seed": seed, "train.batch_size": batch_size})
        return np.array(BatchSampler(config, {"gloss": numbers}, numbers).draw_batches(steps))

    expected = draw_batches(0, range(60))
    np.testing.assert_array_equal(draw_batches(0, range(start, 60)), expected[:, start:])
    assert not np.array_equal(draw_batches(1, range(60)), expected)
    indices, noise = expected.reshape(2, -1)[:, : 2 * clip_count]
    assert sorted(indices[:clip_count]) == sorted(indices[clip_count:]) == list(numbers)
    assert len(set(noise)) == len(noise)
