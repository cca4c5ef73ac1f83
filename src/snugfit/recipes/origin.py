"""What was settled when a run began, and so holds when it goes on."""

import dataclasses
from pathlib import Path
from typing import Any

from snugfit.data.tasks import Task
from snugfit.errors import SnapshotError
from snugfit.ranks import Ranks
from snugfit.recipes.job import Job, Optimizer
from snugfit.snapshots import loading
from snugfit.snapshots.bases import Bases
from snugfit.snapshots.reader import Snapshot, use_snapshot
from snugfit.weights import kernels
from snugfit.weights.precision import Precision

# Of a run's folder. A run keeps the format that it was begun in, since its splits depend on that.
RUN_FORMAT = 2

STEPS_NAME = "the number of steps (--epochs, --max-steps)"  # in a run's identity


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    format: int
    precision: Precision | None  # None if frozen weights are float32 tensors, for torch's products
    task: Task | None = None  # as detected, which a later snugfit may have to ask about
    optimizer: Optimizer = Optimizer.AUTO
    pass_tokens: int | None = None  # 0 if each batch is a pass of its own
    steps: int = 0  # as last planned
    first_steps: int = 0  # as planned at the start, before any rise of `--epochs`
    done: int = 0
    rising_from: int = 0  # the step at which the learning rate last started from nothing

    @classmethod
    def new(cls, job: Job) -> "Origin":
        return cls(format=RUN_FORMAT, precision=kernels.choose(job.precision))

    def settled(self, steps: int, pass_tokens: int, optimizer: Optimizer) -> "Origin":
        """A run may be made longer. Fewer steps show in its identity, and are refused there."""
        is_longer = steps > self.steps > 0
        return dataclasses.replace(
            self,
            optimizer=optimizer,
            pass_tokens=pass_tokens,
            steps=steps,
            first_steps=self.first_steps if steps >= self.steps > 0 else steps,
            rising_from=self.done if is_longer else self.rising_from,
        )

    @property
    def fields(self) -> dict[str, Any]:
        """For a snapshot."""
        precision = self.precision and self.precision.value
        return dataclasses.asdict(self) | {
            "precision": precision,
            "task": None,  # it is in the run's identity
            "optimizer": self.optimizer.value,
        }


def find_origin(job: Job, ranks: Ranks) -> Origin:
    """That of the run which this job goes on with, or else a new one. Rank 0's serves all."""
    fields = Origin.new(job).fields
    with ranks.together(SnapshotError):
        goes_on = ranks.is_first and job.resumable and not job.restart
        if goes_on and (saved := saved_run(job.snapshot_directory)) is not None:
            steps = saved.get("identity", {}).get(STEPS_NAME, 0)
            unsaid = {"format": 1, "precision": None, "pass_tokens": 0, "rising_from": 0}
            fields |= unsaid | {
                "optimizer": Optimizer.ADAMW.value,
                "steps": steps,
                "first_steps": steps,
            }
            fields |= {name: saved[name] for name in fields if name in saved}
            fields["task"] = (
                saved.get("identity", {}).get("--task") if fields["format"] == 1 else None
            )
    fields = ranks.share(fields)[0]
    if fields["format"] not in range(1, RUN_FORMAT + 1):
        raise SnapshotError(
            f"{job.out} is a run of format {fields['format']}, and this snugfit reads up to "
            f"{RUN_FORMAT}. Upgrade it, or choose another --out."
        )
    kinds = {"precision": Precision, "optimizer": Optimizer, "task": Task}
    return Origin(
        **fields | {name: kind(fields[name]) for name, kind in kinds.items() if fields[name]}
    )


def saved_run(directory: Path) -> dict[str, Any] | None:
    def run_in(snapshot: Snapshot) -> Any:
        run = snapshot.state.get("run") if isinstance(snapshot.state, dict) else None
        return loading.build(run or {}, {}) | {"done": snapshot.manifest.step}

    return use_snapshot(directory, None, Bases(directory, None), run_in)
