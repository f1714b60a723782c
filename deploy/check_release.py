"""Exit with an error if this release cannot read the settings of the home in argv[1], or import a role.

install.sh runs this before it stops the previous release.
"""

import sys
from pathlib import Path
from pkgutil import resolve_name

from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.service.supervisor import _ROLE_FACTORIES
from ophtha_daemon.store.home import Home

try:
    Home(Path(sys.argv[1]))
except OphthaError as error:
    sys.exit(f"Error: {error}")
for factory in _ROLE_FACTORIES.values():
    resolve_name(factory)
