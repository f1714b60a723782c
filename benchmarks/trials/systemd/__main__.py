"""Run deploy/install.sh and the units under a real systemd, in a Debian 12 container.

    sudo .venv/bin/python -m benchmarks.trials.systemd CACHE_DIRECTORY [upgrade|fresh]

Requires root, git, python3.11 and the Debian packages debootstrap, systemd-container and poppler-utils.
The first run fills CACHE_DIRECTORY with about 14 GB. The container has only a loopback network.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
from contextlib import closing
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.trials.systemd import cache, fresh_install, upgrade
from benchmarks.trials.systemd.host import Host

ROOT = Path(__file__).parents[3]
PREVIOUS_COMMIT = "6d01f42"  # Release 0.1.0.
SCENARIOS = {"upgrade": upgrade.run_scenario, "fresh": fresh_install.run_scenario}


def export_sources(directory: Path) -> None:
    """Write the previous release to `directory`/previous, and the working tree to `directory`/current."""
    archive = subprocess.check_output(["git", "archive", PREVIOUS_COMMIT], cwd=ROOT)
    with tarfile.open(fileobj=BytesIO(archive)) as members:
        members.extractall(directory / "previous", filter="data")
    names = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in filter(lambda name: name and os.path.lexists(ROOT / name), names.split("\0")):
        (target := directory / "current" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, target, follow_symlinks=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("scenarios", nargs="*", choices=SCENARIOS, help="default: both")
    arguments = parser.parse_args()
    directory = arguments.cache_directory.absolute()
    os.umask(0o022)
    directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as temporary_directory:
        export_sources(sources := Path(temporary_directory, "sources"))
        cache.ensure_debian_tree(directory / "debian")
        cache.sync_dependencies("python3.11", sources / "previous", directory / "python3.11")
        cache.sync_dependencies(sys.executable, sources / "current", directory / "python3.14")
        cache.ensure_compilable_model(directory / "compilable.zip")
        os.unshare(os.CLONE_NEWNET)
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        for name in arguments.scenarios or SCENARIOS:
            with closing(Host(Path(temporary_directory, name), directory, sources)) as host:
                SCENARIOS[name](host)


if __name__ == "__main__":
    main()
