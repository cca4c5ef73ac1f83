"""`Snapshots`: checkpoints that write only what has changed, and survive a power cut."""

import contextlib
import functools
import numbers
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from snugfit.errors import SnapshotError, warn
from snugfit.ranks import Ranks
from snugfit.snapshots import access, files, loading, sharing
from snugfit.snapshots.arrays import View
from snugfit.snapshots.bases import Bases, PathLike
from snugfit.snapshots.capture import capture
from snugfit.snapshots.holding import Held, hold
from snugfit.snapshots.reader import Snapshot, use_snapshot
from snugfit.snapshots.records import Manifest
from snugfit.snapshots.runs import Run
from snugfit.snapshots.store import Store, writing
from snugfit.snapshots.writer import Draft, Read, Writer

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Snapshots:
    """A folder of snapshots of a training run.

        snapshots = snugfit.Snapshots("run/snapshots", keep=3)
        state = {"model": model, "optimizer": optimizer}
        done = snapshots.restore(state) or 0
        ...
        snapshots.save(step, state)

    A state nests containers, tensors, arrays, plain values and objects with `state_dict()`. The
    random state of torch, NumPy and Python is saved and restored with it.

    `keep` is how many of the latest snapshots stay, or None for all. Those of another run are set
    aside, and never deleted. `base` names pretrained safetensors files, or their folder, to copy in
    and code against. `moments="bf16"` rounds the running averages of optimizers, and is the only
    way in which a snapshot loses anything.

    With a `group` of `torch.distributed`, all of its ranks call `save` and `restore`, and each gets
    its own state back. Only the first uses the folder.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        keep: int | None = 3,
        base: PathLike | Iterable[PathLike] | None = None,
        moments: Literal["exact", "bf16"] = "exact",
        group: "ProcessGroup | None" = None,
    ) -> None:
        files.require_linux()
        if moments not in ("exact", "bf16"):
            raise _ArgumentError(f"moments must be 'exact' or 'bf16', not {moments!r}.")
        self._keep = None if keep is None else _whole_number("keep", keep, least=1)
        self._round_moments = moments == "bf16"
        self._directory = Path(directory).expanduser().absolute()
        self._ranks = Ranks(group)
        self._bases = Bases(self._directory, base if self._ranks.is_first else None)
        self._run = Run(self._directory)
        self._store: Store | None = None
        self._background: _Background | None = None
        self._lock = threading.RLock()
        self._changing = False

    def __enter__(self) -> "Snapshots":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def save(self, step: int, state: Any, *, background: bool = False, pin: bool = False) -> None:
        """Saves the state as it is now, in place of any snapshot of the same step.

        It is durable on return. With `background` it is durable when `wait` returns, and inside a
        `Runtime` training goes on meanwhile. A pinned snapshot outlives `keep`.
        """
        step = _whole_number("step", step, least=0)
        with self._turn():
            with self._ranks.together(SnapshotError):
                self.wait()
                rounds = self._round_moments
                draft, views = capture(step, state, access.current(), pin=pin, round_moments=rounds)
            write = functools.partial(self._write, views, background)
            sharing.save(self._ranks, draft, views, write)

    def restore(self, state: Any, step: int | None = None) -> int | None:
        """Loads a snapshot into `state`, in place, and returns its step.

        With no `step` that is the last one saved which is whole, and None if none was ever saved.
        """
        use = functools.partial(self._use, step, self._run.note)
        return sharing.restore(self._ranks, state, use)

    def load(self, step: int | None = None) -> Any:
        """A snapshot as new, plain data. An object is there as its `state_dict()`."""
        if loaded := self._use(step, self._run.note_load, lambda s: [loading.load(s, s.state)]):
            return loaded[0]
        raise SnapshotError(f"{self._directory} has no snapshots.")

    def steps(self) -> list[int]:
        """The steps that have a snapshot, in ascending order."""
        self.wait()
        return sorted(e.step for e in files.snapshots_among(files.list_entries(self._directory)))

    def wait(self) -> None:
        """Returns when the last save is durable, or raises its error."""
        with self._lock:
            if background := self._background:
                error, self._background = background.join(), None
                if error:
                    raise error

    def close(self) -> None:
        """Waits, and then lets another writer have the folder."""
        with self._turn():
            try:
                self.wait()
            finally:
                if self._store and not self._background:
                    self._store.close()

    def _write(
        self, views: list[View], background: bool, draft: Draft, elsewhere: Sequence[Read]
    ) -> None:
        """The draft's arrays are this rank's `views`, and then those that are `elsewhere`."""
        with writing(self._directory), contextlib.ExitStack() as cleanup:
            reach, store, run = access.current(), self._claim(), self._run.name_for(draft.step)
            writer = Writer(store.catalog, self._bases, draft, run, cleanup)
            overlaps = background and reach.can_overlap()
            held = hold(draft.arrays[: len(views)], views, reach, cleanup) if overlaps else {}
            for number, read in enumerate([*(view.read for view in views), *elsewhere]):
                if number not in held:
                    writer.add(number, read)
            finish = functools.partial(self._finish, writer, held, store, cleanup.pop_all())
            if held:
                self._background = _Background(draft.step, finish)
            else:
                finish()

    def _finish(
        self, writer: Writer, held: dict[int, Held], store: Store, cleanup: contextlib.ExitStack
    ) -> None:
        """It may run on the background thread, which every method waits for."""
        with writing(store.directory), cleanup:
            for number in list(held):
                array = held.pop(number)  # a tensor that training has let go is freed once read
                writer.add(number, array.read)
                array.release()
            manifest = writer.commit()
        self._run.note(manifest)
        named = [base.sha256 for base in self._bases.named]
        try:
            with store.catalog.changing():
                store.drop(store.catalog.surplus(self._keep), run=manifest.run, spared_bases=named)
        except OSError as error:
            warn(
                f"Step {manifest.step} is saved, but older snapshots in {store.directory} cannot "
                f"be removed: {error.strerror}."
            )

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Other threads wait for it. A signal handler cannot, since it runs on top of the save."""
        with self._lock:
            if self._changing:
                raise SnapshotError(
                    "A save is under way on this thread. In a signal handler, set a flag, and save "
                    "between steps."
                )
            try:
                self._changing = True
                yield
            finally:
                self._changing = False

    def _claim(self) -> Store:
        """Becomes the folder's one writer, until `close`."""
        if not (self._store and self._store.is_held):
            self._store = Store(self._directory, self._store.catalog if self._store else None)
        return self._store

    def _use(
        self,
        step: int | None,
        note: Callable[[Manifest, bool], None],
        use: Callable[[Snapshot], Any],
    ) -> Any:
        def use_and_note(snapshot: Snapshot) -> Any:
            result = use(snapshot)
            note(snapshot.manifest, step is None)
            return result

        step = None if step is None else _whole_number("step", step, least=0)
        self.wait()
        return use_snapshot(self._directory, step, self._bases, use_and_note)


class _ArgumentError(SnapshotError, ValueError):
    pass


class _Background:
    """The rest of a save, on a thread that the interpreter waits for before it exits."""

    def __init__(self, step: int, work: Callable[[], None]) -> None:
        self._step = step
        self._error: Exception | None = None
        self._done = threading.Event()  # an interrupted `Thread.join` can take a live one for dead
        self._process = os.getpid()
        threading.Thread(target=self._run, args=(work,), name="snugfit-save", daemon=False).start()

    def join(self) -> Exception | None:
        if os.getpid() != self._process:  # a forked child has no such thread
            return None
        self._done.wait()
        return self._error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
            # The next call may be hours away, or never come.
            warn(f"The background save of step {self._step} failed. {error}")
        finally:
            self._done.set()


def _whole_number(name: str, value: Any, *, least: int) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (whole and least <= value < 2**63):
        raise _ArgumentError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return int(value)
