"""Runs contenders in fresh processes that take turns, so the machine's drift hits all alike."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable

from benchmarks.contender import Contender

# The optimizer's state appears in the first step, and is planned for after the second. On a slow
# drive, a plan's first step still pays for the one before it.
WARM_UP_STEPS = 3

_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


class ContenderFailedError(Exception):
    pass


def race(
    workload: str,
    contenders: list[Contender | Callable[[int], Contender]],
    turns: int,
    warm_up_steps: int = WARM_UP_STEPS,
    growth: float = 0,
) -> list[dict]:
    """One record per contender, with the time and the writes of each turn.

    A function in the list makes its contender from the peak, in bytes, of the one before it.
    """
    runners: list[_Runner] = []
    with contextlib.ExitStack() as stack:
        for entry in contenders:
            contender = entry(runners[-1].steps[-1]["peak_bytes"]) if callable(entry) else entry
            runners.append(_Runner(workload, contender, growth))
            stack.callback(runners[-1].process.kill)
            for _ in range(warm_up_steps):
                runners[-1].take_step()
        for turn in range(turns):
            for runner in runners if turn % 2 else reversed(runners):
                runner.take_step()
        return [runner.finish(warm_up_steps) for runner in runners]


class Taker:
    """A process that takes a step for each line that it reads, and answers with a line of JSON."""

    def __init__(self, label: str, *arguments: object, **environment: str) -> None:
        self._label = label
        self.steps: list[dict] = []
        self.process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            env=os.environ | _QUIET | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            bufsize=1,
        )

    def take_step(self) -> None:
        self.process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # `_parse` says how it has ended
            self.process.stdin.write("\n")
        self.steps.append(self._parse(self.process.stdout.readline()))
        self.process.send_signal(signal.SIGSTOP)

    def last_words(self) -> dict:
        self.process.send_signal(signal.SIGCONT)
        self.process.stdin.close()
        record = self._parse(self.process.stdout.read())
        self.process.wait()
        return record

    def _parse(self, text: str) -> dict:
        if not text:
            raise ContenderFailedError(f"{self._label} ended with status {self.process.wait()}")
        return json.loads(text)


class _Runner(Taker):
    def __init__(self, workload: str, contender: Contender, growth: float) -> None:
        self._contender, fields = contender, json.dumps(dataclasses.asdict(contender))
        super().__init__(contender.label, "benchmarks.contender", workload, fields, growth)

    def finish(self, warm_up_steps: int) -> dict:
        record = dataclasses.asdict(self._contender) | self.last_words()
        counted, before = self.steps[warm_up_steps:], self.steps[warm_up_steps - 1 : -1]
        record["seconds"] = [step["seconds"] for step in counted]
        record["warm_up_seconds"] = [step["seconds"] for step in self.steps[:warm_up_steps]]
        for key, total in self.steps[-1]["totals"].items():
            record[f"total_{key}"] = total
            pairs = zip(counted, before, strict=True)
            record[key] = [now["totals"][key] - then["totals"][key] for now, then in pairs]
        return record
