#!/usr/bin/env bash
# Creates an empty virtual environment in directory $1 with the Python version in .python-version.
# Set PYTHON if that interpreter is not on PATH as python<version>.
set -euo pipefail

version=$(<"$(dirname "$0")/../.python-version")
python=${PYTHON:-python$version}

if [ "$("$python" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" != "$version" ]; then
  cat >&2 <<MESSAGE
Error: Ophtha needs Python $version, and \`$python\` is missing or is another version.
A later Python does not work yet, because pyjpegls and scikit-image have no build for it.
Install Python $version with its venv module, or set PYTHON to the path of that interpreter.
MESSAGE
  exit 1
fi
"$python" -m venv --clear "$1"
