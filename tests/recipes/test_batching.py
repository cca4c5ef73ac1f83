import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from snugfit.recipes.batching import count_steps, training_steps
from support.processes import run_script


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 40), min_size=1, max_size=150),
    st.integers(1, 9),
    st.integers(1, 3),
    st.integers(0, 70),
)
def test_an_epoch_has_each_item_once_and_can_be_entered_anywhere(lengths, size, accumulate, done):
    tokens = np.array(lengths, np.uint32)
    count = count_steps(len(tokens), size, accumulate)
    steps = list(itertools.islice(training_steps(tokens, size, accumulate, 7), 2 * count + done))
    for epoch in (0, 1):
        batches = [batch for step in steps if step.epoch == epoch for batch in step.batches]
        assert sorted(itertools.chain(*batches)) == list(range(len(tokens)))
        assert max(map(len, batches)) <= min(size, min(map(len, batches)) + 1)
    assert next(training_steps(tokens, size, accumulate, 7, done)) == steps[done]


def test_texts_are_batched_by_length_and_still_shuffled():
    tokens = np.random.default_rng(0).integers(5, 200, 6400).astype(np.uint32)
    steps = itertools.islice(training_steps(tokens, 32, 1, 0), 400)
    batches = [step.batches[0] for step in steps]
    widths = np.array([tokens[batch].max() for batch in batches[:200]], float)
    assert 32 * widths.sum() < 1.05 * tokens.sum()
    assert widths[1] == tokens.max()
    assert abs(np.corrcoef(widths[:-1], widths[1:])[0, 1]) < 0.2
    assert not set(map(frozenset, batches[:200])) & set(map(frozenset, batches[200:]))


def test_preparing_batches_starts_no_second_team_of_threads():
    result = run_script("""
        import os, torch
        from concurrent.futures import ThreadPoolExecutor
        from snugfit.recipes.batching import Prefetcher

        def threads_after_work(_):
            torch.ones(2**20).add_(1)
            return len(os.listdir("/proc/self/task"))

        torch.set_num_threads(2)
        before = threads_after_work(0)
        [(_, during)] = Prefetcher(threads_after_work)([0])
        later = ThreadPoolExecutor(1).submit(torch.get_num_threads).result()
        print(during - before, torch.get_num_threads(), later)
    """)
    assert result.stdout.split() == ["1", "2", "2"], result.stderr
