"""Send SIGKILL to every role and to the supervisor at random times during traffic.

Images arrive by C-STORE and in a watched directory. Results go to a PACS, an HL7 receiver and a FHIR server,
and some exams are signed.
"""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psutil

from benchmarks.trials.archive import ImageArchive
from benchmarks.trials.deployment import (
    TIMEOUT_SECONDS,
    Site,
    TrialEnvironment,
    TrialResult,
    repeat_in_thread,
)
from benchmarks.trials.exporting_device import ExportingDevice
from benchmarks.trials.health_records import HealthRecords
from benchmarks.trials.signer import Signer
from ophtha_daemon.core.processes import get_process_name
from ophtha_daemon.store.tables import RunningRole
from ophtha_daemon.store.watch_tables import WatchedFile
from tests.support.servers import wait_until

# Low weights limit the run time: a worker starts slowly, and killing the supervisor restarts every role.
KILL_WEIGHTS = {"listener": 20, "watcher": 22, "sender": 28, "scheduler": 16, "worker": 12, "supervisor": 2}
_MAX_LIFETIME_SECONDS = {"listener": 1, "watcher": 0.5, "sender": 0.5, "scheduler": 2, "worker": 3}


def run_trial(
    environment: TrialEnvironment,
    count: int = 200,
    weights: dict[str, int] = KILL_WEIGHTS,
    in_flight: int = 40,
) -> TrialResult:
    kills = {role: round(count * weight / sum(weights.values())) for role, weight in weights.items()}
    with ExitStack() as stack:
        archive, records = ImageArchive(), stack.enter_context(closing(HealthRecords()))
        device = ExportingDevice(environment.directory / "share", archive, in_flight // 2)
        sections = {"watch": [device.settings], **records.settings}
        site = stack.enter_context(closing(Site(environment, dimse_timeout=3, archive=archive, **sections)))
        signer = Signer(site.harness, archive, device)
        daemon = stack.enter_context(site.harness.run_daemon())
        with (
            site.generate_traffic(in_flight // 2),
            repeat_in_thread(device.export_next_files),
            repeat_in_thread(signer.sign_next_exam),
            ThreadPoolExecutor(len(kills)) as pool,
        ):
            killers = [pool.submit(_run_kill_loop, site, role, kills[role]) for role in _MAX_LIFETIME_SECONDS]
            for _ in range(kills.get("supervisor", 0)):
                site.wait_for_reports(3)
                daemon.kill()
                daemon.wait()
                daemon = stack.enter_context(site.harness.run_daemon())
            for killer in killers:
                killer.result()
            wait_until(lambda: device.late_file_count, TIMEOUT_SECONDS)  # Implies a sign-off.
        wait_until(device.are_files_archived, TIMEOUT_SECONDS)
        site.wait_until_idle()
        return {
            "kills": kills,
            "statuses": _format_statuses(site.status_counts),
            **_check_consistency(site, device, records, signer),
        }


def _check_consistency(
    site: Site, device: ExportingDevice, records: HealthRecords, signer: Signer
) -> TrialResult:
    with site.harness.home.database.begin_read() as session:
        result = device.check_images(session)
        result |= records.check_messages(session, signer.signed_revisions)
        result |= signer.check_reports(session)
    site.acknowledged.update(device.get_image_uids())
    return site.check_consistency() | result


def _run_kill_loop(site: Site, role: str, kill_count: int) -> None:
    """Kill `kill_count` processes of `role`, each after it has begun to work, to interrupt an operation."""
    rng, killed, seen = random.Random(role), 0, set()
    while killed < kill_count:
        pid = wait_until(lambda: _find_working_pid(site, role, seen), TIMEOUT_SECONDS)
        seen.add(pid)
        with suppress(psutil.NoSuchProcess):  # It exited with its supervisor.
            process = psutil.Process(pid)
            if role in ("listener", "watcher"):
                _wait_for_next_image(site, role)
            time.sleep(rng.uniform(0, _MAX_LIFETIME_SECONDS[role]))
            if process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                killed += 1


def _wait_for_next_image(site: Site, role: str) -> None:
    def count_images() -> int:
        if role == "listener":
            return site.status_counts[0]
        with site.harness.home.database.begin_read() as session:
            return session.query(WatchedFile).count()

    previous_count = count_images()
    wait_until(lambda: count_images() > previous_count, TIMEOUT_SECONDS)


def _find_working_pid(site: Site, role: str, seen: set[int]) -> int | None:
    time.sleep(0.2)
    before, _, since = site.read_log().rpartition(f"started the {role} as process ")
    if not before or (pid := int(since.split()[0])) in seen:
        return None
    if role in ("worker", "sender"):
        return pid if re.search(f"{role}: exam .*(analysed|delivered)", since) else None
    with site.harness.home.database.begin_read() as session:
        return pid if session.get(RunningRole, get_process_name(pid)) else None


def _format_statuses(status_counts: Counter[int | None]) -> dict[str, int]:
    return {"none" if status is None else f"0x{status:04X}": count for status, count in status_counts.items()}
