import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainkit.data.augment import Augment
from trainkit.data.batches import Batches, Scoring
from trainkit.data.dataset import Split
from trainkit.data.fields.scaling import moments
from trainkit.data.splits import Splitter

counts, seeds = st.integers(2, 200), st.integers(0, 2**32)


def numbered(count):
    return Split.of(np.arange(count)[:, None], np.arange(count))


def steps(batches, epoch=0, position=0):
    chunks = batches.epoch(epoch, position)
    return [[(batch.y.tolist(), batch.share) for batch in step] for chunk in chunks for step in chunk.steps]


@given(st.lists(st.integers(1, 150), min_size=2, max_size=6).filter(lambda sizes: sum(sizes) > 20), seeds)
def test_splits_are_a_stratified_partition(sizes, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    rows = Splitter(0.2, 0.1, seed).split(len(labels), labels=labels)
    assert sorted(np.concatenate(list(rows.values()))) == list(range(len(labels)))
    assert set(labels[rows["train"]]) == set(labels)
    for name, share in (("val", 0.2), ("test", 0.1)):
        assert np.abs(np.bincount(labels[rows[name]], minlength=len(sizes)) - share * np.array(sizes)).max() <= 2


@given(
    st.lists(st.integers(0, 40), min_size=60, max_size=200, unique=False).filter(lambda g: len(set(g)) > 10),
    seeds,
    st.booleans(),
)
def test_a_group_never_straddles_splits(groups, seed, in_order):
    groups = np.array(groups)
    rows = Splitter(split_seed=seed).split(len(groups), groups=groups, in_order=in_order)
    found = [set(groups[index]) for index in rows.values()]
    assert sum(map(len, found)) == len(set(groups))
    if in_order:
        assert max(found[0]) < min(found[1]) and max(found[1]) < min(found[2])


@given(counts, st.integers(1, 40), st.integers(1, 4), st.integers(1, 9), seeds, st.integers(0, 200))
def test_steps_depend_on_neither_chunks_nor_where_an_epoch_is_entered(count, size, accumulate, chunk, seed, position):
    plain = steps(Batches(numbered(count), lambda x, y: (x, y), size, seed, accumulate))
    assert sorted(row for step in plain for rows, _ in step for row in rows) == list(range(count))
    assert all(sum(weight for _, weight in step) == pytest.approx(1) for step in plain)
    chunked = Batches(numbered(count), lambda x, y: (x, y), size, seed, accumulate, steps_per_chunk=chunk)
    position %= len(plain)
    assert steps(chunked, 0, position) == plain[position:]


def test_each_epoch_and_each_seed_has_its_own_order():
    orders = [steps(Batches(numbered(50), lambda x, y: (x, y), 10, seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({str(order) for order in orders}) == 4


@given(counts, st.integers(2, 40), st.integers(2, 5), st.integers(1, 2), st.booleans())
def test_ranks_together_weigh_every_row_as_one_process_does(count, size, world, fewest, summed):
    def weights(rank, world):
        batches = Batches(
            numbered(count), lambda x, y: (x, y), size, fewest=fewest, summed=summed, rank=rank, world=world
        )
        found = np.zeros((len(batches.steps), count))
        for index, [(rows, weight)] in enumerate(steps(batches)):
            assert len(rows) >= fewest
            found[index, rows] = weight / (1 if summed else len(rows))
        return found

    np.testing.assert_allclose(np.mean([weights(rank, world) for rank in range(world)], 0), weights(0, 1))


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 5))
def test_each_evaluation_row_counts_once(count, size, world):
    shares = [list(Scoring(numbered(count), lambda x: x, size, rank, world)) for rank in range(world)]
    assert [row for share in shares for batch in share if batch.rows for row in batch.y.tolist()] == list(range(count))
    assert len(set(map(len, shares))) == 1


@given(st.booleans(), st.integers(0, 3), seeds)
def test_augmentation_is_a_flip_and_a_shift(flip, shift, seed):
    augment, x = Augment(flip, shift), torch.rand(8, 2, 6, 7)
    draws = augment.draw(np.random.default_rng(seed), 8)
    for image, found, (mirror, down, across) in zip(x, augment(x, draws), draws.tolist()):
        assert mirror <= flip and max(abs(down), abs(across)) <= shift
        padded = torch.nn.functional.pad(image.flip(2) if mirror else image, [3] * 4, "replicate")
        assert torch.equal(found, padded[:, 3 + down : 9 + down, 3 + across : 10 + across])


@given(seeds, st.sampled_from([0, 1e9]))
def test_scaling_is_fitted_on_the_given_rows_alone(seed, offset):
    x = np.random.default_rng(seed).normal(offset, 2, (40, 3, 4, 4))
    x[30:] = 1e12
    center, scale = moments(x, np.arange(30))
    np.testing.assert_allclose([center, scale], [x[:30].mean((0, 2, 3)), x[:30].std((0, 2, 3))], rtol=1e-6)
