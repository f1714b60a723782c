"""Install 0.1.0, fail to upgrade it in several ways, upgrade it, roll back, and upgrade it again."""

import datetime
import hashlib
import sqlite3
from contextlib import closing
from typing import Any

import ophtha_daemon
from benchmarks.trials.systemd.host import HOME, HOME_PYTHON, INSTALL, Host, build_infected_exam, log_step
from ophtha_daemon.demo.objects import Study
from tests.stored.test_stored_releases import assert_contains
from tests.stored.write import PASSWORD
from tests.support.harness import make_photograph
from tests.support.servers import wait_until

_UNITS = ("ophtha", "ophtha-worker@1")
_LISTINGS = ("exams list", "exams holds", "users list", "thresholds show demo-fk")


def run_scenario(host: Host) -> None:
    with host.boot_system():
        install_previous_release(host)
        check_failed_upgrades(host)
        check_upgrade(host)
        check_rollback(host)
        check_upgrade_with_drop_in(host)


@log_step
def install_previous_release(host: Host) -> None:
    host.run_as_admin("cd /usr/src/previous && sudo deploy/install.sh")
    archive = "/usr/src/current/tests/stored/0.1.0.tar.xz"
    host.run_shell(f"rm -r {HOME}/*; python3 -m tarfile -e {archive} .; cp -r home/* {HOME}")
    host.run_shell(f"chown -R ophtha: {HOME}; chmod -R go= {HOME}")
    host.write_settings()
    host.run_as_admin("sudo ophtha doctor && sudo systemctl enable --now ophtha")
    host.check_reporting("PREVIOUS")


@log_step
def check_failed_upgrades(host: Host) -> None:
    def assert_not_upgraded(command: str, expected_text: str) -> None:
        output = host.run_as_admin(command, expected_code=1)
        assert expected_text in output, output
        assert host.run_as_admin("sudo ophtha --version") == "ophtha 0.1.0"
        assert host.get_unit_property("ActiveState") == "active"

    pid = host.get_unit_property("MainPID")
    assert_not_upgraded(f"sudo PYTHON=python3 {INSTALL}", "needs Python 3.14")
    assert_not_upgraded(f"sudo PYTHON={HOME_PYTHON} {INSTALL}", "the service cannot run /home/")
    assert_not_upgraded(f"sudo PIP_FIND_LINKS=/mnt {INSTALL}", "setuptools")
    assert len(list((host.root / "opt/ophtha/releases").iterdir())) == 1, "an incomplete release remains"
    host.write_settings("[listener]\nunknown = 1\n")
    assert_not_upgraded(f"sudo {INSTALL}", "listener.unknown")
    host.write_settings()
    assert host.get_unit_property("MainPID") == pid, "the service was stopped"

    _execute_sql(host, "CREATE TABLE prior_references (id)")  # Fails the fourth migration.
    assert_not_upgraded(f"sudo {INSTALL}", "are unchanged")
    _execute_sql(host, "DROP TABLE prior_references")
    host.check_reporting("NOT-UPGRADED")


@log_step
def check_upgrade(host: Host) -> None:
    """Upgrade with one queued and one undelivered exam, and close the terminal during the migration."""
    current_time = datetime.datetime.now(datetime.UTC)
    window = [f"{current_time + datetime.timedelta(hours=hours):%H:%M}" for hours in (6, 7)]
    host.write_settings(f"[analysis]\nglaucoma_window = {window}\n")
    host.run_as_admin(f"sudo systemctl restart {' '.join(_UNITS)}")
    host.pacs.is_full = True
    photograph = Study("QUEUED").build_photograph(make_photograph("advanced"))
    host.send_images([photograph, *build_infected_exam("UNDELIVERED")])
    wait_until(lambda: host.run_json("exams list --patient UNDELIVERED")["exams"][0]["state"] == "delivering")
    before = _read_state(host)
    assert before["queue"]["queued"] == 1, before["queue"]

    host.run_shell(f"""
        setsid {INSTALL} >/dev/full 2>&1 &
        while kill -0 $! && ! pgrep -f 'db [u]pgrade'; do sleep 0.1; done
        kill -HUP -- -$!
        wait
    """)
    assert host.run_as_admin("sudo ophtha --version") == f"ophtha {ophtha_daemon.__version__}"
    assert [host.get_unit_property("ActiveState", unit) for unit in _UNITS] == ["active"] * 2
    assert_contains(_read_state(host), before)
    host.sign_in("reviewer", PASSWORD)

    host.pacs.is_full = False
    host.write_settings()
    host.run_as_admin("sudo systemctl stop ophtha-worker@1 && sudo systemctl restart ophtha")
    for patient_id in ("QUEUED", "UNDELIVERED"):
        host.wait_for_report(patient_id)
    host.check_reporting("UPGRADED")


@log_step
def check_rollback(host: Host) -> None:
    """Follow docs/install.md."""
    previous = host.run_shell("dirname $(dirname /opt/ophtha/releases/*/lib/python3.11)")
    backup = max((host.home_directory / "backups").iterdir()).name
    host.run_as_admin(f"""
        sudo systemctl stop ophtha 'ophtha-worker@*'
        sudo ln -sfn {previous} /opt/ophtha/current
        sudo sh -c 'cd {HOME} && mkdir newer && mv ophtha.db* newer'
        sudo ophtha restore {HOME}/backups/{backup}
        sudo systemctl start ophtha
    """)
    patient_ids = {exam["patient_id"] for exam in host.run_json("exams list")["exams"]}
    assert {"STORED-1", "QUEUED"} <= patient_ids and "UPGRADED" not in patient_ids
    host.check_reporting("ROLLED-BACK")


@log_step
def check_upgrade_with_drop_in(host: Host) -> None:
    """The database that a drop-in names is migrated, not the one in the settings file."""
    variable = f"OPHTHA_DATABASE__URL=sqlite:///{HOME}/other.db"
    host.run_shell(f"systemctl stop ophtha; cp -p {HOME}/ophtha.db {HOME}/other.db")
    host.write_drop_in(f"Environment={variable}")
    host.run_as_admin(f"sudo systemctl start ophtha && sudo {INSTALL}")
    assert "ROLLED-BACK" in host.run_as_admin(f"sudo {variable} ophtha exams list")


def _execute_sql(host: Host, statement: str) -> None:
    with closing(sqlite3.connect(host.home_directory / "ophtha.db", timeout=30)) as connection:
        connection.execute(statement)


def _read_state(host: Host) -> dict[str, Any]:
    """Return the listings, the queue, the active models, and the digests of the stored files."""
    status = host.run_json("status")
    patterns = ("ophtha.toml", "bundles/*/*.*", "spool/*/*.dcm")
    paths = [path for pattern in patterns for path in host.home_directory.glob(pattern)]
    return (
        {command: host.run_json(command) for command in _LISTINGS}
        | {key: status[key] for key in ("queue", "models")}
        | {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}
    )
