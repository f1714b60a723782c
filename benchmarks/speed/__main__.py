"""Time Ophtha and its baselines sequentially on synthetic inputs, and print a Markdown table.

Usage: python -m benchmarks.speed [NAME]... [--quick] [--work DIR]
"""

import argparse
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.measure import print_row, print_table_header

NAMES = ("keratitis", "eye", "vessels", "receipt", "watch", "worker", "training", "commands", "console")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"All by default: {', '.join(NAMES)}.")
    parser.add_argument("--quick", action="store_true", help="Small inputs only.")
    parser.add_argument("--work", type=Path, help="Directory that caches the inputs between runs.")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"unknown benchmark: {', '.join(unknown)}")
    print_table_header()
    with TemporaryDirectory() as temporary_directory:
        for name in arguments.names or NAMES:
            work_directory = (arguments.work or Path(temporary_directory)).absolute() / name
            work_directory.mkdir(parents=True, exist_ok=True)
            module = import_module(f"benchmarks.speed.{name}")
            for row in module.run_benchmark(work_directory, arguments.quick):
                print_row(row)


if __name__ == "__main__":
    main()
