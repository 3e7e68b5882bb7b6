"""Runs the stages within the time limit, each job in a process of its own, and saves the results as they come.

This process never opens a driver, so nothing that a driver does can stop it.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import mkdtemp

from benchmarks.devices.plan import Check, Job, Outcome, Stage, allowance
from benchmarks.devices.results import Results

WORKER = (sys.executable, "-m", "benchmarks.devices.worker")

_ROOT = Path(__file__).parents[2]
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 1.0
"""A worker ends itself at its deadline, and says where it was. It is killed this much later."""
_WORTH_STARTING_SECONDS = 2.0
_LOAD = Check("load")
_NEED_THE_MODEL = frozenset({"agreement", "decode", "prefill", "launches", "unfused_decode", "unfused_prefill"})


class Runner:
    """Starts workers, and gathers their outcomes into `results`. It calls `save` after every change."""

    def __init__(
        self, results: Results, folder: Path, seconds: float, save: Callable[[], None], worker: Sequence[str] = WORKER
    ) -> None:
        """`folder` takes the models, and the workers' files."""
        self._results = results
        self._folder = folder
        self._started = time.monotonic()
        self._seconds = seconds
        self._save = save
        self._worker = worker

    @property
    def seconds_left(self) -> float:
        return self._started + self._seconds - time.monotonic()

    def plan(self, stages: Sequence[Stage]) -> None:
        for job in (job for stage in stages for job in stage.jobs):
            planned = self._results.planned.setdefault(job.backend, [])
            planned += [check for check in job.checks if check not in planned]
        self._save()

    def run(self, stages: Sequence[Stage]) -> None:
        """A second round gives the time that is left to the checks that were cut off or not reached."""
        for again in ((), ("cut off",)):
            remaining = list(stages)
            while remaining := [each for each in remaining if self._open_jobs(each.jobs, again)]:
                self.run_together(self._open_jobs(remaining[0].jobs, again), allowance(remaining, self.seconds_left))
                del remaining[0]

    def run_together(self, jobs: Sequence[Job], seconds: float) -> None:
        """After a crash, a new process goes on with the job's next check."""
        deadline = time.monotonic() + min(seconds, self.seconds_left) - _GRACE_SECONDS
        workers: list[_Worker] = []

        def start(jobs: Sequence[Job]) -> None:
            if deadline - time.monotonic() >= _WORTH_STARTING_SECONDS:
                workers.extend(_Worker(self._worker, job, self._folder, deadline, self._results) for job in jobs)

        try:
            start(jobs)
            while workers:
                time.sleep(_POLL_SECONDS)
                has_news = False
                for worker in list(workers):
                    is_over = worker.is_over()
                    has_news |= worker.read_events() or is_over
                    if is_over:
                        workers.remove(worker)
                        worker.end()
                        start(self._open_jobs([worker.job]))
                if has_news:
                    self._results.seconds = time.monotonic() - self._started
                    self._save()
        finally:
            for worker in workers:
                worker.kill()

    def _open_jobs(self, jobs: Sequence[Job], again: Sequence[str] = ()) -> list[Job]:
        """The checks that have no outcome, then those with a status in `again`, which may well hang again."""
        outcomes = self._results.outcomes

        def is_open(backend: str, check: Check) -> bool:
            loaded = outcomes.get((backend, _LOAD))
            if check.kind in _NEED_THE_MODEL and loaded and loaded.status not in ("done", *again):
                return False
            return (backend, check) not in outcomes or outcomes[backend, check].status in again

        def remainder(job: Job) -> Job:
            checks = [check for check in job.checks if is_open(job.backend, check)]
            checks.sort(key=lambda check: (job.backend, check) in outcomes and check != _LOAD)
            return replace(job, checks=checks)

        return [job for job in map(remainder, jobs) if job.checks]


class _Worker:
    """A process that makes a job's checks. It appends a line of JSON to a file as each begins, and as each ends."""

    def __init__(self, command: Sequence[str], job: Job, models: Path, deadline: float, results: Results) -> None:
        self.job = job
        self._deadline = deadline
        self._results = results
        self._current: Check | None = None
        self._has_begun = False
        self._bytes_read = 0
        own = Path(mkdtemp(dir=models))
        self._events = own / "events"
        self._events.touch()
        self._log = own / "log"
        order = {**asdict(job), "models": str(models), "until": time.time() + deadline - time.monotonic()}
        (own / "job.json").write_text(json.dumps(order), encoding="utf-8")
        with self._log.open("wb") as log:
            words = [*command, str(own / "job.json"), str(self._events)]
            self._process = subprocess.Popen(words, cwd=_ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self._deadline + _GRACE_SECONDS

    def read_events(self) -> bool:
        """Returns whether there were any."""
        lines = self._events.read_bytes()[self._bytes_read :].split(b"\n")[:-1]
        backend = self.job.backend
        for line in lines:
            self._bytes_read += len(line) + 1
            event = json.loads(line)
            if "warning" in event:
                self._results.warnings[backend, event["warning"]] = None
            elif "begin" in event:
                self._current = self.job.checks[event["begin"]]
                self._has_begun = True
                self._results.running[backend, self._current] = time.monotonic()
            else:
                self._settle(Outcome(**event))
        return bool(lines)

    def end(self) -> None:
        """Give an outcome to the check that the process ended in, if there is one."""
        status = self._process.poll()
        self.kill()
        is_late = time.monotonic() >= self._deadline - _POLL_SECONDS
        if not (self._has_begun or is_late):  # Without this, a process that cannot start would be started for ever.
            self._current = self.job.checks[0]
        if self._current is None:
            return
        last_words = self._log.read_text(encoding="utf-8", errors="replace").strip()
        if is_late:
            seconds = time.monotonic() - self._results.running[self.job.backend, self._current]
            self._settle(Outcome("cut off", detail=f"after {seconds:.0f} s{_place(last_words)}"))
        else:
            how = f"signal {-status}" if status and status < 0 else f"status {status}"
            self._settle(Outcome("failed", detail=f"the process ended with {how}. {last_words[:600]}".strip()))

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # A process that is stuck inside a driver may not die.
            self._process.wait(_GRACE_SECONDS)

    def _settle(self, outcome: Outcome) -> None:
        assert self._current
        self._results.outcomes[self.job.backend, self._current] = outcome
        self._results.running.pop((self.job.backend, self._current), None)
        self._current = None


def _place(log: str) -> str:
    """The innermost frame of the main thread, which `faulthandler` lists last."""
    _, found, frames = log.rpartition("(most recent call first):\n")
    if not found or '"' not in frames:
        return ""
    _, path, rest = frames.splitlines()[0].split('"')
    return f", at {'/'.join(Path(path).parts[-2:])}{rest}"
