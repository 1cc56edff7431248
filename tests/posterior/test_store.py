import pytest
import torch

from softleap.posterior.store import DrawStore, Slot

SLOTS = {"sparse": Slot((7, 43), sparse=True), "dense": Slot((5,)), "scalar": Slot(())}


def draws(count):
    values = [torch.randn(count, *slot.shape) for slot in SLOTS.values()]
    values[0] *= torch.rand_like(values[0]) < 0.1
    return values


def filled(counts, capacity=8):
    store = DrawStore(SLOTS, len(counts), capacity, torch.float32)
    given = [draws(count) for count in counts]
    for chain, values in enumerate(given):
        if counts[chain]:
            store.append(chain, [v[0] for v in values])
            store.extend(chain, [v[1:] for v in values])
    return store, given


def test_draws_come_back_exactly_and_are_copies():
    store, given = filled([8, 8])
    expected = [torch.stack(chains) for chains in zip(*given, strict=True)]
    for value in given[0]:
        value.zero_()
    for name, values in zip(SLOTS, expected, strict=True):
        assert torch.equal(store.whole(name), values)
        assert torch.equal(store.get(name, 1, slice(1, None, 3)), values[1, 1::3])
    assert store.zero_share("sparse") == pytest.approx((expected[0] == 0).double().mean())


def test_sparse_draws_take_a_bit_per_weight_and_their_values():
    store, ((sparse, *_),) = filled([8])
    size = sum(t.nbytes for name, t in store.state_dict().items() if name.endswith("/sparse"))
    assert size == 4 * sparse.count_nonzero() + 8 * 38 < sparse.nbytes / 5


def test_a_half_filled_store_resumes():
    first, given = filled([3, 0, 2])
    second = DrawStore(SLOTS, 3, 8, torch.float32)
    second.load_state_dict(first.state_dict())
    more = draws(2)
    second.extend(2, more)
    assert second.counts == [3, 0, 4]
    assert torch.equal(second.get("sparse", 2), torch.cat([given[2][0], more[0]]))


@pytest.mark.parametrize(
    ("counts", "kept", "length"),
    [([8, 8, 2], [0, 1], 8), ([5, 4, 4], [0, 1, 2], 4), ([0, 3], [1], 3)],
)
def test_ragged_chains_keep_the_most_draws(counts, kept, length):
    store, given = filled(counts)
    store, chains = store.rectangle()
    assert chains == kept
    for place, name in enumerate(SLOTS):
        assert torch.equal(store.whole(name), torch.stack([given[c][place][:length] for c in kept]))


def test_it_never_grows():
    store, _ = filled([8])
    with pytest.raises(IndexError, match="only 8 draws"):
        store.extend(0, draws(1))


def test_draws_that_cannot_fit_are_refused():
    with pytest.raises(MemoryError, match=r"TiB of memory.*fewer draws"):
        DrawStore(SLOTS, 4, 10**12, torch.float32)
