"""The result type and timing functions of the speed benchmarks. Imports only the standard library."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

OPHTHA = Path(sys.executable).with_name("ophtha")


@dataclass(frozen=True)
class Row:
    title: str
    seconds: float
    baseline: str = ""
    baseline_seconds: float | None = None
    target: float | None = None
    """The target value of `ratio`."""
    note: str = ""
    """For example the peak memory, the backend or the agreement with the baseline."""

    @property
    def ratio(self) -> float | None:
        return self.baseline_seconds and self.baseline_seconds / self.seconds


def print_table_header() -> None:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{processor[1] if processor else 'Unknown processor'}, {len(os.sched_getaffinity(0))} cores\n")
    print("| Work | Ophtha, s | Baseline | Baseline, s | Ratio | Target | Note |\n" + "|---" * 7 + "|")


def print_row(row: Row) -> None:
    cells = (
        row.title,
        f"{row.seconds:.3g}",
        row.baseline,
        f"{row.baseline_seconds:.3g}" if row.baseline_seconds else "",
        f"{row.ratio:.2f}x" if row.ratio else "",
        f"{row.target:g}x" if row.target else "",
        row.note,
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_seconds(operation: Callable[[], object], repeats: int = 1) -> float:
    """Return the median wall time of `repeats` calls."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        operation()
        times.append(time.perf_counter() - started)
    return median(times)


def run_command(*arguments: object) -> tuple[float, float]:
    """Return (wall seconds, peak resident megabytes of the largest process). Raise on a non-zero exit."""
    started = time.perf_counter()
    process = subprocess.Popen([*map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, usage.ru_maxrss / 1024
