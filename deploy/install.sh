#!/usr/bin/env bash
# Installs or upgrades Ophtha as a systemd service. Requires root and is idempotent: it preserves
# settings and data, and builds the new release before it stops the running one.
set -euo pipefail
umask 022

source_directory=$(cd "$(dirname "$0")/.." && pwd)
home=/var/lib/ophtha
sources=(LICENSE README.md cli.py migrations models ophtha_daemon pyproject.toml deploy/constraints.txt)

exit_with_error() {
  printf '%s\n' "$@" >&2
  exit 1
}

[ "$(id -u)" -eq 0 ] || exit_with_error "Run this as root: sudo $0"

archive_sources() {
  tar --create --directory "$source_directory" --exclude __pycache__ --sort name --mtime @0 \
    --owner 0 --group 0 --numeric-owner --mode u=rwX,go=rX "${sources[@]}"
}

has_systemd() { [ -d /run/systemd/system ]; }
# In its own session, so that Ctrl+C cannot interrupt a migration.
run_as_ophtha() { (cd / && setsid --wait runuser -u ophtha -- "$@"); }

getent group video >/dev/null || groupadd --system video
id ophtha >/dev/null 2>&1 ||
  useradd --system --user-group --groups video --home-dir "$home" --shell /usr/sbin/nologin ophtha

release=/opt/ophtha/releases/$(archive_sources | sha256sum | cut -c 1-12)
if [ ! -e "$release/complete" ]; then
  build=$(mktemp -d)
  trap 'rm -rf "$build"; [ -e "$release/complete" ] || rm -rf "$release"' EXIT
  archive_sources | tar --extract --directory "$build"
  "$source_directory/deploy/create-venv.sh" "$release"
  # ProtectHome and PrivateTmp hide these directories from the units.
  interpreter=$(readlink -f "$release/bin/python")
  if [[ $interpreter =~ ^/(home|root|run/user|tmp|var/tmp)/ ]] || ! run_as_ophtha "$interpreter" -c ''; then
    exit_with_error "Error: the service cannot run $interpreter." \
      "Install Python under /usr or /opt, readable by all users, and set PYTHON to its path."
  fi
  "$release/bin/pip" install --quiet --constraint "$build/deploy/constraints.txt" "$build"
  touch "$release/complete"
fi

install -d -m 0700 -o ophtha -g ophtha "$home"
[ -e "$home/ophtha.toml" ] ||
  install -m 0600 -o ophtha -g ophtha "$source_directory/deploy/ophtha.example.toml" "$home/ophtha.toml"

running_units=()
has_systemd && mapfile -t running_units < <(systemctl list-units --plain --no-legend \
  --state active,activating ophtha.service 'ophtha-worker@*.service' | cut -d ' ' -f 1)
# A drop-in can override settings, such as database.url. The check and the migration need the same values.
for unit in "${running_units[@]}"; do
  while IFS= read -r -d '' assignment; do
    export "${assignment?}"
  done < <(grep -sz '^OPHTHA_' "/proc/$(systemctl show --value --property MainPID "$unit")/environ")
done
[ "$(readlink /opt/ophtha/current)" != "$release" ] || running_units=()
control_running_units() { [ ${#running_units[@]} -eq 0 ] || systemctl "$1" "${running_units[@]}"; }

run_as_ophtha "$release/bin/python" - "$home" <"$source_directory/deploy/check_release.py"
install -d /opt/ophtha/empty

# Until the units run again, a closed terminal must not stop the script: ignore signals and defer output.
trap '' HUP INT PIPE TERM
control_running_units stop
if ! output=$(run_as_ophtha "$release/bin/ophtha" --home "$home" db upgrade 2>&1); then
  control_running_units start || true
  exit_with_error "$output" "The database and the release in service are unchanged."
fi
ln -sfn "$release" /opt/ophtha/current
install -m 0755 "$source_directory/deploy/ophtha" /usr/local/bin/ophtha
install -m 0644 "$source_directory"/deploy/systemd/*.service /etc/systemd/system/
if has_systemd; then
  systemctl daemon-reload
fi
control_running_units start ||
  exit_with_error "$output" "Error: the new release is installed, but did not start." \
    "See \`sudo journalctl -t ophtha\`. docs/install.md explains how to roll back."

echo "$output"
echo "Ophtha is installed in $release."
if ! has_systemd || ! systemctl is-active --quiet ophtha.service; then
  echo "Name your PACS in $home/ophtha.toml, check with \`sudo ophtha doctor\`,"
  echo "and start with \`sudo systemctl enable --now ophtha\`."
fi
