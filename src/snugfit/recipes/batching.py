"""Which items go together, in what order, and the thread that prepares them."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from snugfit.torch_internals import work_alone

# Items are sorted by length within pools of this many batches: little padding, and still shuffled.
_POOL_BATCHES = 50

# A plan serves the steps that are smaller than its own. The first step is not like the rest.
LEADING_BATCHES = 2

Order = TypeVar("Order")
Product = TypeVar("Product")


class Step(NamedTuple):
    epoch: int
    batches: list[list[int]]


def count_steps(items: int, batch_size: int, accumulate: int) -> int:
    """In an epoch."""
    return math.ceil(math.ceil(items / batch_size) / accumulate)


def training_steps(
    tokens: NDArray[np.uint32], batch_size: int, accumulate: int, seed: int, done: int = 0
) -> Iterator[Step]:
    """Without end. The order follows from the seed, so `done` says where the data is."""
    first_epoch, skipped = divmod(done, count_steps(len(tokens), batch_size, accumulate))
    for epoch in itertools.count(first_epoch):
        batches = _shuffled(tokens, batch_size, np.random.RandomState([seed, epoch]), epoch == 0)
        batches = itertools.islice(batches, skipped * accumulate, None)
        while step := list(itertools.islice(batches, accumulate)):
            yield Step(epoch, step)
        skipped = 0


def longest_first(tokens: NDArray[np.uint32], batch_size: int) -> Iterator[list[int]]:
    """Every item once."""
    order = np.argsort(-tokens.astype(np.int64), kind="stable")
    for start in range(0, len(order), batch_size):
        yield order[start : start + batch_size].tolist()


def _shuffled(
    tokens: NDArray[np.uint32], batch_size: int, chance: np.random.RandomState, is_first: bool
) -> Iterator[list[int]]:
    """Batches are evenly filled, since batch norm learns nonsense from a last one of one or two.

    A run begins with its longest items. A budget that is too small then fails at once.
    """
    count = math.ceil(len(tokens) / batch_size)
    size, fuller = divmod(len(tokens), count)
    starts = np.arange(count + 1) * size + np.minimum(np.arange(count + 1), fuller)
    order = chance.permutation(len(tokens))
    shortness = -tokens.astype(np.int64)
    leading = min(LEADING_BATCHES, count) if is_first and tokens.any() else 0
    for pool in range(0, count, _POOL_BATCHES):
        part = order[starts[pool] : starts[min(pool + _POOL_BATCHES, count)]]
        part[:] = part[np.argsort(shortness[part], kind="stable")]
    longest = np.argsort(shortness, kind="stable")[:leading][::-1]
    for batch, item in enumerate(longest):
        order[order == item], order[starts[batch]] = order[starts[batch]], item
    for batch in itertools.chain(range(leading), leading + chance.permutation(count - leading)):
        yield order[starts[batch] : starts[batch + 1]].tolist()


class Prefetcher(Generic[Order, Product]):
    """Works one order ahead, on a thread, which unlike a worker process is inside the budget."""

    def __init__(self, prepare: Callable[[Order], Product]) -> None:
        self.seconds = 0.0  # that the thread has worked
        self._prepare = prepare

    def __call__(self, orders: Iterable[Order]) -> Generator[tuple[Order, Product], None, None]:
        with ThreadPoolExecutor(1, initializer=work_alone) as thread:
            ready = None
            for order in orders:
                upcoming = thread.submit(self._timed, order)
                if ready:
                    yield ready.result()
                ready = upcoming
            if ready:
                yield ready.result()

    def _timed(self, order: Order) -> tuple[Order, Product]:
        started = time.thread_time()
        product = self._prepare(order)
        self.seconds += time.thread_time() - started
        return order, product
