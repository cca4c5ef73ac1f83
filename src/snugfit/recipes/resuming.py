"""Saving a run as it goes, and taking it up again where it stopped."""

import contextlib
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import torch
import xxhash

from snugfit.errors import OptionError, SnapshotError, warn
from snugfit.ranks import Ranks
from snugfit.recipes.job import Job, Optimizer, Stopped
from snugfit.recipes.origin import STEPS_NAME, Origin, saved_run
from snugfit.snapshots import access
from snugfit.snapshots.arrays import View, describe_array
from snugfit.snapshots.codec import new_buffer
from snugfit.snapshots.files import list_entries
from snugfit.snapshots.records import CHUNK_BYTES
from snugfit.snapshots.snapshots import Snapshots
from snugfit.snapshots.store import Store, writing
from snugfit.weights.precision import Precision
from snugfit.weights.tensor import matrix_of

# An identity has these only if they are set.
_OPTIONAL = {"--lora-alpha", "--lora-dropout"}


class _Interrupted(Exception):
    """Unwinds the work between two steps, before the snapshot that a signal has asked for."""

    def __init__(self, step: int) -> None:
        self.step = step


class Checkpoints:
    """The snapshots of one run. If the job is not resumable, it does nothing.

    `identity` is what must be the same for the run to go on: settings by name, and digests.
    """

    def __init__(
        self,
        job: Job,
        ranks: Ranks,
        snapshots: Snapshots,
        origin: Origin,
        identity: dict[str, Any],
        state: dict[str, Any],
    ) -> None:
        self._job, self._ranks, self._snapshots, self._state = job, ranks, snapshots, state
        self._origin = origin
        self._run: dict[str, Any] = origin.fields | {"identity": identity, "machine": _machine()}
        self._saved_at = time.monotonic()
        self._caught: int | None = None  # by this rank
        self._signal: int | None = None  # that all of them know of
        self.before_saving: Callable[[], None] = lambda: None
        self.on_signal: Callable[[], None] = lambda: None

    def resume(self) -> int:
        """Restores the state, and returns the steps that are done."""
        if not self._job.resumable:
            return 0
        with self._ranks.together(SnapshotError):
            if self._ranks.is_first:
                self._snapshots._claim()  # a second run is refused now, not at its first save
                self._require_same_run()
        state = self._state | {"run": {"machine": dict(self._run["machine"])}}
        done = self._snapshots.restore(state) or 0
        if changes := _changes(state["run"]["machine"], self._run["machine"]):
            warn(f"{changes}, so the last bits may differ from those of an unbroken run.")
        return done

    def after_step(self, step: int, seconds_between: float) -> None:
        """Saves if that is due. Raises `Stopped` if a signal has asked for that."""
        job = self._job
        by_steps = job.save_steps and step % job.save_steps == 0
        is_due = self._confer(by_steps or time.monotonic() > self._saved_at + seconds_between)
        if self._signal:
            self.finish(step)
        elif is_due:
            self._save(step, background=True)

    @contextlib.contextmanager
    def heeding_signals(self, step: int) -> Iterator[Callable[[], object]]:
        """For long work that changes no state, inside `stopping_on_signals`.

        It gives a function to call now and then. The block ends when every rank's has.
        """

        def heed(is_busy: bool = True) -> bool:
            is_any_busy = self._confer(is_busy)
            if self._signal and is_any_busy:
                raise _Interrupted(step)
            return is_any_busy

        yield heed
        while heed(is_busy=False):
            pass

    def finish(self, step: int) -> None:
        """Saves the last step of this process."""
        if self._job.resumable and step:
            self._save(step, background=False)
        self._confer(False)
        if self._signal:
            raise Stopped(step, self._signal)

    def _confer(self, flag: object) -> bool:
        """Whether any rank has this flag set. They also learn of each other's signals."""
        flags, signals = zip(*self._ranks.share((bool(flag), self._caught or 0)), strict=True)
        self._signal = max(signals) or None
        return any(flags)

    def _require_same_run(self) -> None:
        directory, identity = self._job.snapshot_directory, self._run["identity"]
        if (saved := saved_run(directory)) is None:
            return
        unsaid = {"--optimizer": Optimizer.ADAMW.value}
        was, identity = unsaid | saved.get("identity", {}), unsaid | identity
        if (asked := self._job.precision) is not Precision.AUTO:
            kept = self._origin.precision or Precision.FLOAT32
            was, identity = (
                was | {"--precision": kept.value},
                identity | {"--precision": asked.value},
            )
        if self._origin.steps < (steps := saved.get("steps", 0)):
            was, identity = was | {STEPS_NAME: steps}, identity | {STEPS_NAME: self._origin.steps}
        if changes := _changes(
            was, dict.fromkeys(was.keys() & _OPTIONAL, "the default") | identity
        ):
            raise SnapshotError(
                f"{directory} is from another run: {changes}. Go back to that run's settings, "
                "choose another --out, or pass --restart."
            )

    def _save(self, step: int, *, background: bool) -> None:
        self.before_saving()
        self._snapshots.save(step, self._state | {"run": self._run}, background=background)
        self._saved_at = time.monotonic()

    @contextlib.contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C wait for the end of the step. A second one acts at once."""
        if not self._job.resumable or threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}

        def restore_handlers() -> None:
            for number, handler in before.items():
                signal.signal(number, handler)

        def note(number: int, frame: FrameType | None) -> None:
            self._caught = number
            self.on_signal()
            restore_handlers()

        for number in before:
            signal.signal(number, note)
        try:
            yield
        except _Interrupted as interruption:
            self.finish(interruption.step)
        finally:
            restore_handlers()


def set_aside(directory: Path) -> None:
    """Makes way for a new run. The old one's snapshots stay, as `<directory>.previous`."""
    if list_entries(directory):
        previous = directory.with_suffix(".previous")
        with writing(directory), contextlib.closing(Store(directory)):  # not from under a run
            shutil.rmtree(previous, ignore_errors=True)
            directory.rename(previous)


def require_same_job(ranks: Ranks, identity: dict[str, Any]) -> None:
    ranks.meet()  # a board may be slow to load
    own = {name: repr(value) for name, value in identity.items()}
    first, *others = ranks.share(own)
    for rank, theirs in enumerate(others, start=1):
        if names := [name for name in first if theirs.get(name) != first[name]]:
            raise OptionError(f"Rank {rank} differs from rank 0 in {'; '.join(names)}.")


def digest_identity(identity: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(identity).encode())


def digest_weights(weights: dict[str, torch.Tensor]) -> bytes:
    """Of their values, so a frozen weight has the digest that it would have in memory."""
    hashed, buffer = xxhash.xxh3_64(), new_buffer(CHUNK_BYTES)
    for name, tensor in weights.items():
        hashed.update(repr(describe_array(tensor, name)).encode())
        for piece in matrix.pieces() if (matrix := matrix_of(tensor)) else [tensor]:
            view = View(piece, array := describe_array(piece, name), access.current())
            for start in array.starts:
                view.read(start, chunk := buffer[: array.span_bytes(start)])
                hashed.update(chunk.data)
    return hashed.digest()


def _machine() -> dict[str, Any]:
    return {
        "torch's version": str(torch.__version__),
        "the number of threads": torch.get_num_threads(),
        "the processor's instruction set": torch.backends.cpu.get_cpu_capability(),
    }


def _changes(saved: dict[str, Any], now: dict[str, Any]) -> str:
    """A digest, which is bytes, would tell the user nothing."""
    return "; ".join(
        f"{name} changed"
        if isinstance(value, bytes)
        else f"{name} was {saved.get(name)}, not {value}"
        for name, value in now.items()
        if saved.get(name) != value
    )
