"""Runs contenders in fresh processes that take turns, so the machine's drift hits all alike."""

import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.bounds import least_written_bytes, smallest_room_bytes
from benchmarks.contender import Contender
from snugfit.units import MIB

# The optimizer's state appears in the first step, and is planned for after the next.
WARM_UP_TURNS = 2

_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
NO_PAGE_FAULTS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}


class ContenderFailedError(Exception):
    pass


def race(
    workload: str,
    contenders: list[Contender],
    turns: int,
    steps_per_turn: int = 1,
    warm_up_turns: int = WARM_UP_TURNS,
) -> list[dict]:
    """One record per contender, with the time and the writes of each steady turn."""
    with tempfile.TemporaryDirectory() as folder:
        runners: list[_Runner] = []
        try:
            for index, contender in enumerate(contenders):
                runners.append(
                    _Runner(workload, contender, steps_per_turn, Path(folder, str(index)))
                )
                runners[-1].pause()
            for turn in range(warm_up_turns + turns):
                for runner in runners if turn % 2 else reversed(runners):
                    runner.take_turn()
            return [runner.finish(warm_up_turns) for runner in runners]
        finally:
            for runner in runners:
                runner.process.kill()


class _Runner:
    def __init__(self, workload: str, contender: Contender, steps: int, trace_path: Path) -> None:
        self._contender, self._trace_path = contender, trace_path
        self._turns: list[dict] = []
        fields = json.dumps(dataclasses.asdict(contender))
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "benchmarks.contender",
                workload,
                fields,
                str(steps),
                trace_path,
            ],
            env=os.environ | _QUIET | (NO_PAGE_FAULTS if contender.method == "tuned" else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )
        self._receive()

    def pause(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def take_turn(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.write("\n")
        self._turns.append(self._receive())
        self.pause()

    def finish(self, warm_up_turns: int) -> dict:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.close()
        record = dataclasses.asdict(self._contender) | self._receive()
        self.process.wait()
        steady = self._turns[warm_up_turns:]
        record |= {key: [turn[key] for turn in steady] for key in ("seconds", "written_bytes")}
        if self._trace_path.exists() and not (self._contender.recompute or self._contender.cuda):
            trace, machine = pickle.loads(self._trace_path.read_bytes())
            # The bound is given all that the budget leaves, with none of the runtime's margins.
            room_bytes = self._contender.budget_mib * MIB - record["fixed_bytes"]
            record["least_written_bytes"] = least_written_bytes(trace, room_bytes)
            record["smallest_room_bytes"] = {
                "snugfit": smallest_room_bytes(trace, machine, whole_tensors=False),
                "snugfit, whole tensors": smallest_room_bytes(trace, machine, whole_tensors=True),
            }
        return record

    def _receive(self) -> dict:
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise ContenderFailedError(
            f"{self._contender.label} ended with status {self.process.wait()}"
        )
