"""The names of the daemon's roles."""

REQUIRED_ROLES = ("listener", "scheduler", "worker", "sender")
"""Each of these is needed for a report to reach the PACS."""
ROLES = (*REQUIRED_ROLES, "console", "watcher")
