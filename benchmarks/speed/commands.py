"""Time every command once, as a new process, in the order of a typical deployment.

The models use the `demo` recipe and train on phantoms, so the times include almost no network inference.
"""

import compileall
import datetime
import os
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

from PIL import Image
from pydicom import Dataset

import ophtha_daemon.models
from benchmarks.speed.measure import OPHTHA, Row
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.pacs import LOOPBACK, find_free_port
from ophtha_daemon.demo.phantoms import cornea
from ophtha_daemon.models.findings import Outcome
from ophtha_daemon.store.heartbeats import count_running_roles
from tests.support.command_reference import iter_commands
from tests.support.harness import DaemonHarness, make_noise
from tests.support.records import add_review
from tests.support.servers import Orthanc, open_private_network, wait_until

_WITHOUT_TORCH = ("--help", "status", "exams list")
_UNTIMED_COMMANDS = ("quickstart", "datasets fetch")
"""Both download data sets, and `quickstart` trains a full-size model."""
_HEAVY_MODULES = ("torch", "matplotlib", "sklearn", "scipy", "cv2", "pydicom")


def run_benchmark(work_directory: Path, quick: bool) -> list[Row]:
    for package in (ophtha_daemon, ophtha_daemon.models):  # As installing a wheel does.
        compileall.compile_dir(package.__path__[0], quiet=1)
    with TemporaryDirectory(dir=work_directory) as temporary_directory, open_private_network():
        directory, port = Path(temporary_directory), find_free_port()
        with closing(Orthanc(directory / "orthanc", port, forwards=False)) as orthanc:
            rows = list(_measure_commands(directory, port, orthanc))
        if not quick:
            rows.append(_measure_command(directory, "demo --out demonstration"))
    names = [" ".join(tokens[1:]) for tokens, _ in iter_commands()]
    names = [name for name in names if name not in _UNTIMED_COMMANDS]
    missing = [name for name in names if not any(f"`ophtha {name}" in row.title for row in rows)]
    assert missing == ["demo"] * quick, f"commands not timed: {missing}"
    return rows


def _measure_commands(directory: Path, port: int, orthanc: Orthanc) -> Iterator[Row]:
    def measure_lines(*lines: str) -> Iterator[Row]:
        return (_measure_command(directory, line) for line in lines)

    _write_unidentified_files(directory / "share")
    init_options = f"--port {port} --peer ORTHANC@{LOOPBACK}:{orthanc.port} --watch {directory / 'share'}"
    yield from measure_lines("--help", f"init --demonstration {init_options}", "datasets list")
    _write_patients(directory / "archive", range(100, 112))
    visits = _write_patients(directory / "visits", range(1, 5))
    training_options = "fk archive/labels.csv --recipe demo --set image.max_steps=40"
    yield from measure_lines(
        f"train {training_options} --name first", f"crossval {training_options} --folds 2"
    )
    if not (directory.parent / "second.zip").exists():
        for line in (
            "init --demonstration",
            f"train {training_options} --name second --seed 1",
            "models export second ../second.zip",
        ):
            _measure_command(directory, line, home="elsewhere")
    yield from measure_lines(
        "validate first visits/labels.csv",
        "thresholds fit first visits/labels.csv --min-sensitivity 0.5 --dry-run",
        "thresholds set first window=0.6",
        "thresholds show first",
        "models activate first",
        "models import ../second.zip",
        "models shadow second",
        "models list",
        "route visits/V1",
        "analyze visits/V1 --out reports",
    )
    for image in visits:
        orthanc.upload_dataset(image)
    yield from measure_lines(f"fetch --since {datetime.date.today()}")
    harness = DaemonHarness.open_existing(directory / "home")
    yield from _measure_serve(directory, harness)
    _add_review_and_hold(harness)
    yield from measure_lines(
        *("status", "exams list", "exams show 1", "exams holds", "exams resolve 1 --keep existing"),
        *("exams reopen 1", "exams release --all", "reprocess --patient V2", "models compare", "drift"),
        *("export results results.csv", "export images fk reviewed", "audit"),
        *("users add reader", "users password reader", "users role reader administrator", "users list"),
        *("users full-name reader Example,Reader", "watch list", "watch dismiss 2"),
        f"watch assign 1 --patient V1 --date {datetime.date.today()} --eye R --as fundus",
        *("users remove reader", "models export first first.zip", "models rollback fk", "backup copy"),
        *("resend", "db upgrade", "purge --patient V3"),
    )
    yield _measure_command(directory, "restore copy", home="restored")
    harness.home.database.engine.dispose()


def _measure_command(directory: Path, line: str, home: str = "home") -> Row:
    with TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = _start_command(directory, line, home, log, PYTHONPROFILEIMPORTTIME="1")
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    assert process.returncode == 0, [line, *re.findall("^(?!import time:).+", output, re.MULTILINE)]
    loaded = [name for name in _HEAVY_MODULES if re.search(rf"\| +{name}$", output, re.MULTILINE)]
    assert line not in _WITHOUT_TORCH or "torch" not in loaded, f"{line} imports torch"
    note = f"CPU {usage.ru_utime + usage.ru_stime:.2f} s; imports {', '.join(loaded) or 'no heavy library'}"
    return Row(f"`ophtha {line.partition(' --port')[0]}`", seconds, note=note)


def _start_command(directory: Path, line: str, home: str, log: Any, **variables: str) -> subprocess.Popen:
    variables |= {"OPHTHA_HOME": home, "OPHTHA_GROUPING__QUIET_SECONDS": "0"}
    variables |= {"OPHTHA_LISTENER__HOST": LOOPBACK}
    process = subprocess.Popen(
        [OPHTHA, *line.split()],
        cwd=directory,
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
    )
    assert process.stdin
    with process.stdin:
        process.stdin.write(b"a passphrase for the benchmark")
    return process


def _measure_serve(directory: Path, harness: DaemonHarness) -> Iterator[Row]:
    def is_running() -> bool:
        assert daemon.poll() is None, (directory / "log").read_text()
        with harness.home.database.begin_read() as session:
            return all(count_running_roles(session).values())

    ports = {f"OPHTHA_{section}__PORT": str(find_free_port()) for section in ("CONSOLE", "MONITORING")}
    with (directory / "log").open("w") as log:
        started, daemon = time.perf_counter(), _start_command(directory, "serve", "home", log, **ports)
    try:
        wait_until(is_running)
        yield Row("`ophtha serve`, until every role runs", time.perf_counter() - started)
        wait_until(lambda: {exam["state"] for exam in harness.list_exams()} == {"delivered"})
        wait_until(lambda: len(harness.run_json("watch", "list")["held"]) == 2)
        yield _measure_command(directory, "doctor")
    finally:
        started = time.perf_counter()
        daemon.terminate()
        daemon.wait()
    yield Row("`ophtha serve`, stopping", time.perf_counter() - started)


def _write_patients(directory: Path, numbers: range) -> list[Dataset]:
    """Write one 16-frame exam per number, and a label sheet. Odd numbers are positive."""
    images, sheet = [], ["patient,date,eye,image,label"]
    for number in numbers:
        study, infected = Study(f"V{number}"), range(4, 12) if number % 2 else range(0)
        (directory / study.patient_id).mkdir(parents=True)
        for index, frame in enumerate(
            study.build_confocal_series(cornea.draw_frames(1000 + number, 16, infected))
        ):
            frame.save_as(directory / (name := f"{study.patient_id}/{index}.dcm"), enforce_file_format=True)
            label = Outcome.POSITIVE if index in infected else Outcome.NEGATIVE
            sheet.append(f"{study.patient_id},{study.date},R,{name},{label}")
            images.append(frame)
    (directory / "labels.csv").write_text("\n".join(sheet))
    return images


def _write_unidentified_files(directory: Path) -> None:
    """Write two files whose paths state no patient. The watcher holds them as groups 1 and 2."""
    for seed, name in enumerate(("first", "second")):
        (directory / name).mkdir(parents=True)
        Image.fromarray(make_noise(seed)).save(directory / name / "image.png")


def _add_review_and_hold(harness: DaemonHarness) -> None:
    add_review(harness, 1, is_blind=False, author="reader", R=Outcome.NEGATIVE)
    harness.receive_images(
        Study("V4", datetime.date.today() - datetime.timedelta(1)).build_confocal(
            cornea.draw_frames(0, 1)[0], PatientName="Phantom^Other"
        )
    )
