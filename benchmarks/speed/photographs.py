"""Time the commands and the API on real photographs, beside another release's `ophtha` command.

    python -m benchmarks.speed.photographs DATA PHOTOGRAPHS --previous PATH/bin/ophtha [--home HOME]

Each release trains the default recipe on DATA with an empty cache, then analyses the JPEG files under
PHOTOGRAPHS. With `--home`, that home's active model analyses them in this release instead.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.speed.measure import OPHTHA, Row, measure_seconds, print_row, print_table_header, run_command
from ophtha_daemon import api
from ophtha_daemon.datasets.sources import load_dataset
from ophtha_daemon.models.findings import Task

_BASELINE = "previous release"
_REPEATS_BY_FILE_COUNT = {1: 5, 10: 1, 100: 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--previous", type=Path, required=True)
    parser.add_argument("--home", type=Path)
    arguments = parser.parse_args()
    print_table_header()
    with TemporaryDirectory() as directory:
        homes = {OPHTHA: Path(directory, "current"), arguments.previous: Path(directory, "previous")}
        print_row(_measure_training(homes, arguments.data))
        homes[OPHTHA] = arguments.home or homes[OPHTHA]
        for row in _measure_analysis(homes, sorted(arguments.photographs.rglob("*.jpg")), Path(directory)):
            print_row(row)


def _measure_training(homes: dict[Path, Path], data: Path) -> Row:
    image_count, seconds = sum(len(case.images) for case in load_dataset(Task.GLAUCOMA, [data]).cases), []
    for command, home in homes.items():
        run_command(command, "--home", home, "init")
        seconds.append(run_command(command, "--home", home, "train", "glaucoma", data, "--name", "speed")[0])
        run_command(command, "--home", home, "models", "activate", "speed")
    current, previous = (total / image_count for total in seconds)
    return Row(f"`train`, per photograph of {image_count}", current, _BASELINE, previous, 3)


def _measure_analysis(homes: dict[Path, Path], files: list[Path], directory: Path) -> Iterator[Row]:
    def run_analysis(command: Path, count: int) -> tuple[float, float]:
        with TemporaryDirectory(dir=directory) as output_directory:
            options = ("--as", "fundus", "--out", output_directory)
            return run_command(command, "--home", homes[command], "analyze", *files[:count], *options)

    for command in homes:
        run_analysis(command, 1)  # Fills the caches of compiled networks and bytecode.
    for count, repeats in _REPEATS_BY_FILE_COUNT.items():
        current, previous = ([run_analysis(command, count) for _ in range(repeats)] for command in homes)
        seconds, previous_seconds = (median(time for time, _ in runs) for runs in (current, previous))
        title, note = f"`analyze`, photographs: {len(files[:count])}", f"peak {current[0][1]:,.0f} MB"
        yield Row(title, seconds, _BASELINE, previous_seconds, 2 if count == 1 else None, note)
    seconds = measure_seconds(lambda: api.analyze_files(files[0], homes[OPHTHA]), repeats=5)
    yield Row("`api.analyze_files`, one photograph, repeated", seconds)


if __name__ == "__main__":
    main()
