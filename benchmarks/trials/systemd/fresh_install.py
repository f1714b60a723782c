"""Install the current release on a new system, check the units and the wrapper, and uninstall it."""

import re
import subprocess

from pydicom import Dataset, uid

from benchmarks.trials.systemd.host import HOME, INSTALL, LISTENER_PORT, Host, build_infected_exam, log_step
from ophtha_daemon.demo.pacs import is_listening
from tests.support.servers import wait_until

_PASSWORD = "a trial passphrase"
_UNRESPONSIVE_MOUNT = "/mnt/unresponsive"


def run_scenario(host: Host) -> None:
    with host.boot_system():
        install_release(host)
        check_wrapper(host)
        check_sandbox(host)
        check_late_mount(host)
        check_worker_unit(host)
        check_restarts(host)
        check_unresponsive_mount(host)
    with host.boot_system():
        check_boot(host)
        check_privileged_port(host)
        check_uninstall(host)


@log_step
def install_release(host: Host) -> None:
    host.run_as_admin(f"sudo {INSTALL}")
    host.write_settings()
    host.run_as_admin("sudo ophtha doctor && sudo systemctl enable --now ophtha")
    assert is_listening(LISTENER_PORT), "READY=1 came before the listener"
    assert host.get_unit_property("StatusText").startswith("Running: listener")
    pid = host.get_unit_property("MainPID")
    host.run_as_admin(f"sudo {INSTALL}")
    assert host.get_unit_property("MainPID") == pid, "installing the same release restarted the service"


@log_step
def check_wrapper(host: Host) -> None:
    """Run commands from the administrator's home directory, which the service user cannot enter."""
    assert "Run `sudo ophtha`" in host.run_as_admin("ophtha status", expected_code=1)
    host.run_as_admin(f"echo {_PASSWORD} | sudo ophtha users add admin --role administrator")
    host.run_as_admin("sudo ophtha models import /opt/cache/compilable.zip")
    host.run_as_admin("sudo ophtha models activate compilable")
    for image in _build_compressed_exam("FILES"):
        image.save_as(host.root / f"srv/{image.InstanceNumber}.dcm", enforce_file_format=True)
    (exam,) = host.run_json("analyze /srv")["exams"]
    assert exam["images"] == 12 and not exam["results"][0]["rejected"], exam
    assert "cannot enter /home/admin" in host.run_as_admin("touch a.dcm; sudo ophtha route a.dcm", None)
    assert "1.dcm" in host.run_as_admin("cd /srv && sudo ophtha route 1.dcm")
    host.run_as_admin("sudo install -d -o ophtha -m 700 /srv/backups; sudo ophtha backup /srv/backups/first")


@log_step
def check_sandbox(host: Host) -> None:
    """Check the compiled cache, decoder subprocesses, PDF fonts, the console, the journal and file modes."""
    host.run_shell(f"systemctl stop ophtha; rm -r {HOME}/bundles/*/compiled; systemctl start ophtha")
    host.send_images(_build_compressed_exam("SANDBOX", PatientName="Müller^山田"))
    pdf = host.wait_for_report("SANDBOX")["DOC"].EncapsulatedDocument
    text = subprocess.run(["pdftotext", "-", "-"], input=pdf, capture_output=True, check=True).stdout.decode()
    assert "Müller" in text and "山田" in text, text
    (exam,) = host.run_json("exams list")["exams"]
    assert exam["results"][0]["outcome"] != "ungradable" and not exam["results"][0]["rejected"], exam
    (backend,) = host.run_json("status")["backends"]
    assert backend["backend"].startswith("openvino") and backend["host"], backend
    assert _read_compiled_times(host), "the worker cached no compiled network"

    session = host.sign_in("admin", _PASSWORD)
    for path in ("", "exams/1", "exams/1/images/1/1", "exams/1/revisions/1/report.pdf", "operations"):
        assert session.get(f"{host.console_url}/{path}", allow_redirects=False).status_code == 200, path
    assert host.run_shell("journalctl --quiet -t ophtha OPHTHA_EXAM=1 OPHTHA_ROLE=worker")
    assert host.run_shell("journalctl --quiet -t ophtha --priority warning") == ""
    assert host.run_shell(f"find {HOME} /srv/backups ! -user ophtha -o -perm /077") == ""
    assert host.run_shell("find /opt/ophtha ! -type l \\( ! -user root -o -perm /002 \\)") == ""
    output = _run_in_service(host, "touch /srv/backups/file", expected_code=1)
    assert "Read-only file system" in output, output


@log_step
def check_late_mount(host: Host) -> None:
    """A share that is mounted or unmounted after the start has the same state in the service's namespace."""
    for directory in ("/mnt/share", "/srv/share"):
        host.run_shell(f"mkdir {directory}; mount -t tmpfs tmpfs {directory}; echo data >{directory}/file")
        host.run_shell(f"mount -o remount,ro {directory}")
        assert _run_in_service(host, f"cat {directory}/file") == "data"
        host.run_shell(f"umount {directory}")
        assert _run_in_service(host, f"ls {directory}") == ""


@log_step
def check_worker_unit(host: Host) -> None:
    host.run_as_admin("sudo systemctl enable --now ophtha-worker@1")
    wait_until(lambda: host.run_json("status")["roles"]["worker"] == 2)
    host.run_as_admin("sudo systemctl disable --now ophtha-worker@1")
    assert host.get_unit_property("Result", "ophtha-worker@1") == "success"
    assert host.run_json("status")["roles"]["worker"] == 1


@log_step
def check_restarts(host: Host) -> None:
    for count, (signal_name, expected_result) in enumerate([("KILL", "signal"), ("STOP", "watchdog")], 1):
        host.run_shell(f"kill -{signal_name} {host.get_unit_property('MainPID')}")
        host.run_shell(f"""
            until [ $(systemctl show --value --property NRestarts ophtha) = {count} ]; do sleep 1; done
            until systemctl is-active --quiet ophtha; do sleep 1; done
        """)
        assert f"Failed with result '{expected_result}'" in host.run_shell("journalctl -u ophtha")
        host.send_images(build_infected_exam(signal_name))
        host.wait_for_report(signal_name)


@log_step
def check_unresponsive_mount(host: Host) -> None:
    """Stop and start beside a FUSE mount whose server never replies. It stays mounted for the shutdown."""
    options = "fd=3,rootmode=40000,user_id=0,group_id=0,allow_other"
    script = (
        f"exec 3<>/dev/fuse; mount -i -t fuse -o {options} share {_UNRESPONSIVE_MOUNT}; exec sleep infinity"
    )
    host.run_shell(f"mkdir {_UNRESPONSIVE_MOUNT}; systemd-run sh -ec '{script}'")
    wait_until(lambda: _UNRESPONSIVE_MOUNT in host.run_shell("cat /proc/mounts"))
    host.run_shell(f"timeout 1 ls {_UNRESPONSIVE_MOUNT}", expected_code=124)
    host.run_shell("systemctl stop ophtha")
    assert host.get_unit_property("Result") == "success"
    assert host.run_shell("pgrep --uid ophtha", expected_code=1) == ""
    host.run_shell("systemctl start ophtha")


@log_step
def check_boot(host: Host) -> None:
    assert host.get_unit_property("ActiveState") == "active"
    assert "timed out" not in host.run_shell("journalctl -u ophtha")
    compiled_times = _read_compiled_times(host)
    host.send_images(build_infected_exam("BOOT"))
    host.wait_for_report("BOOT")
    assert _read_compiled_times(host) == compiled_times, "the compiled network was not reused"


@log_step
def check_privileged_port(host: Host) -> None:
    host.write_settings("[listener]\nport = 105\n")
    host.write_drop_in("AmbientCapabilities=CAP_NET_BIND_SERVICE\nCapabilityBoundingSet=CAP_NET_BIND_SERVICE")
    host.run_as_admin("sudo systemctl restart ophtha")
    assert is_listening(105)


@log_step
def check_uninstall(host: Host) -> None:
    """Run the commands of the Uninstall section of docs/install.md."""
    section = host.run_shell("cat /usr/src/current/docs/install.md").partition("## Uninstall")[2]
    keep_data, delete_data = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[:2]
    host.run_as_admin("sudo systemctl enable --now ophtha-worker@1")
    host.run_as_admin(keep_data)
    assert host.run_shell("find /etc /opt /usr/local -maxdepth 4 -name 'ophtha*'") == ""
    assert (host.home_directory / "ophtha.db").exists()
    host.run_as_admin(delete_data)
    assert not host.home_directory.exists() and "ophtha" not in host.run_shell("getent passwd; getent group")


def _build_compressed_exam(patient_id: str, **attributes: str) -> list[Dataset]:
    """JPEG 2000 is decoded in a subprocess."""
    images = build_infected_exam(patient_id, **attributes)
    for image in images:
        image.compress(uid.JPEG2000Lossless)
    return images


def _read_compiled_times(host: Host) -> list[int]:
    paths = sorted(host.home_directory.glob("bundles/*/compiled/**"))
    return [path.stat().st_mtime_ns for path in paths if path.is_file()]


def _run_in_service(host: Host, command: str, expected_code: int = 0) -> str:
    """Run `command` as the service user, in the service's mount namespace."""
    options = f"--target {host.get_unit_property('MainPID')} --mount -S $(id -u ophtha) -G $(id -g ophtha)"
    return host.run_shell(f"nsenter {options} {command}", expected_code=expected_code)
