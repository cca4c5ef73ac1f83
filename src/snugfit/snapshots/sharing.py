"""One folder for all the ranks of a group. The first has it, and the others need no drive.

An array that several ranks have alike is stored once, and is not sent to be saved. The others
travel a chunk at a time, so each rank stays within its own budget.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import xxhash

from snugfit.errors import SnapshotError
from snugfit.ranks import LostRankError, Ranks
from snugfit.snapshots import access, manifest, restoring, tree
from snugfit.snapshots.arrays import View
from snugfit.snapshots.codec import SPARE_BYTES, Buffer, new_buffer, scratch_bytes
from snugfit.snapshots.reader import Sink, Snapshot
from snugfit.snapshots.records import CHUNK_BYTES, Array, Chunk, Manifest, RankState
from snugfit.snapshots.writer import Draft, Read

# Stores a draft, given a reader for each of its arrays that is on another rank.
_Write = Callable[[Draft, Sequence[Read]], None]
# Calls a function with the snapshot to restore, if there is one.
_Use = Callable[[Callable[[Snapshot], int]], int | None]


def save(ranks: Ranks, draft: Draft, views: list[View], write: _Write) -> None:
    if ranks.count == 1:
        write(draft, ())
        return
    if len(set(steps := ranks.share(draft.step))) > 1:
        raise SnapshotError(f"The ranks must save the same step, and have given {steps}.")
    access.current().make_room(2 * CHUNK_BYTES)
    buffer = new_buffer(CHUNK_BYTES)

    def read(number: int, start: int, size_bytes: int) -> Buffer:
        views[number].read(start, buffer[:size_bytes])
        return buffer[:size_bytes]

    with ranks.together(SnapshotError):
        digests = [_digest(a, functools.partial(read, n)) for n, a in enumerate(draft.arrays)]
    with ranks.together(SnapshotError):
        if not ranks.is_first:
            ranks.tell([draft.state, draft.random, draft.arrays, digests], 0)
            _answer(ranks, 0, read)
            return
        offers = [ranks.hear(rank) for rank in ranks.others]
        with _asking(ranks, ranks.others):
            write(*_merge(ranks, draft, digests, offers))


def restore(ranks: Ranks, state: Any, use: _Use) -> int | None:
    def restore_first(snapshot: Snapshot) -> int:
        if ranks.count > 1:
            _require_ranks(snapshot.manifest, ranks.count)
            snapshot.check(snapshot.manifest.chunks())  # while all can still take an older one
        restoring.restore(snapshot, state)
        for rank in ranks.others:
            _serve(ranks, rank, snapshot)
        return snapshot.manifest.step

    step = None
    with ranks.together(SnapshotError):
        if ranks.is_first:
            try:
                return use(restore_first)
            finally:
                for rank in ranks.others:
                    ranks.send(b"", rank)
        problem = None
        while len(data := ranks.receive(0)):  # again, if that snapshot turns out to be damaged
            try:
                with _asking(ranks, [0]):
                    remote = _RemoteSnapshot(ranks, manifest.parse(data.tobytes()))
                    restoring.restore(remote, state)
                step, problem = remote.manifest.step, None
            except LostRankError:
                raise
            except Exception as error:
                problem = error
        if problem:
            raise problem
    return step


def _digest(array: Array, read: Callable[[int, int], Buffer]) -> str:
    hashed = xxhash.xxh3_128(repr(array[1:]).encode())  # all but its name
    for start in array.starts:
        hashed.update(read(start, array.span_bytes(start)).data)
    return hashed.hexdigest()


def _merge(
    ranks: Ranks, draft: Draft, digests: list[str], offers: list[Any]
) -> tuple[Draft, list[Read]]:
    arrays, states, reads = list(draft.arrays), [], []
    known = {digest: number for number, digest in enumerate(digests)}
    for rank, (state, random, rows, their_digests) in enumerate(offers, start=1):
        for number, (row, digest) in enumerate(zip(rows, their_digests, strict=True)):
            if digest not in known:
                array = Array._make(tuple(field) if type(field) is list else field for field in row)
                known[digest] = len(arrays)
                arrays.append(array._replace(name=f"<rank {rank}>.{array.name}"))
                reads.append(functools.partial(_fetch_into, ranks, rank, number))
        states.append(RankState(state, random, tuple(known[d] for d in their_digests)))
    manifest.require_few_chunks(arrays)
    return dataclasses.replace(draft, arrays=tuple(arrays), other_ranks=tuple(states)), list(reads)


def _require_ranks(saved: Manifest, count: int) -> None:
    if (saved_count := len(saved.other_ranks) + 1) != count:
        raise SnapshotError(
            f"Step {saved.step} was saved by {saved_count} rank(s), and this group has {count}. "
            "With no group, restore() gives the first rank's state."
        )


def _serve(ranks: Ranks, rank: int, snapshot: Snapshot) -> None:
    theirs = snapshot.manifest.of_rank(rank)
    size_bytes = CHUNK_BYTES + SPARE_BYTES
    access.current().make_room(2 * size_bytes + scratch_bytes(size_bytes))
    buffers = new_buffer(size_bytes), new_buffer(scratch_bytes(size_bytes))

    def read(number: int, index: int) -> Buffer:
        array = theirs.arrays[number]
        return snapshot.decode(array, array.chunks[index], *buffers)

    ranks.send(manifest.dump(theirs), rank)
    _answer(ranks, rank, read)


class _RemoteSnapshot:
    def __init__(self, ranks: Ranks, manifest: Manifest) -> None:
        self.manifest, self.state = manifest, tree.decode(manifest.state)
        self._ranks = ranks
        self._numbers = {id(array): number for number, array in enumerate(manifest.arrays)}

    def check(self, chunks: Iterable[Chunk]) -> None:
        """The first rank has checked them all."""

    def read(self, arrays: Iterable[tuple[Array, Sink]]) -> None:
        for array, sink in arrays:
            for index, start in enumerate(array.starts):
                sink(start, _fetch(self._ranks, 0, self._numbers[id(array)], index))


def _answer(ranks: Ranks, rank: int, read: Callable[..., Buffer]) -> None:
    """Until that rank has no more to ask. An empty answer stands for a failure."""
    problem = None
    while request := ranks.hear(rank):
        try:
            data: Buffer | bytes = read(*request)
        except Exception as error:
            data, problem = b"", error
        ranks.send(data, rank)
    if problem:
        raise problem


@contextlib.contextmanager
def _asking(ranks: Ranks, answerers: Iterable[int]) -> Iterator[None]:
    try:
        yield
    finally:
        for rank in answerers:
            ranks.tell(None, rank)


def _fetch(ranks: Ranks, rank: int, *request: int) -> Buffer:
    ranks.tell(request, rank)
    if not len(data := ranks.receive(rank)):
        raise SnapshotError(f"Rank {rank} could not read its part of the snapshot.")
    return data


def _fetch_into(ranks: Ranks, rank: int, number: int, start: int, into: Buffer) -> None:
    into[:] = _fetch(ranks, rank, number, start, len(into))
