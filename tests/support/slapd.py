"""A real OpenLDAP server on loopback, with some attributes of Active Directory's schema."""

import base64
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ophtha_daemon.demo.pacs import LOOPBACK, find_free_port, is_listening
from tests.conftest import find_system_tool
from tests.support.servers import wait_until

BASE_DN = "dc=example,dc=org"
BIND_DN, BIND_PASSWORD = f"cn=ophtha,{BASE_DN}", "search account pässword"
REVIEWERS, ADMINISTRATORS = (f"cn={name},{BASE_DN}" for name in ("Eye Clinic (médecins)", "PACS"))
USER_PASSWORD = "directory password"

_ROOT_DN, _ROOT_PASSWORD = f"cn=root,{BASE_DN}", "root password"
_TEXT_TYPE = "EQUALITY caseIgnoreMatch SYNTAX 1.3.6.1.4.1.1466.115.121.1.15"
_ATTRIBUTE_TYPES = {
    "objectGUID": "EQUALITY octetStringMatch SYNTAX 1.3.6.1.4.1.1466.115.121.1.40",
    "memberOf": "SUP distinguishedName",
    **dict.fromkeys(("sAMAccountName", "userPrincipalName", "userAccountControl"), _TEXT_TYPE),
    **dict.fromkeys(("accountExpires", "pwdLastSet", "nsAccountLock"), _TEXT_TYPE),
}
# `bind_anon_dn` makes a bind with an empty password succeed, as it does in Active Directory.
_CONFIGURATION = f"""
allow bind_anon_dn
moduleload back_mdb
moduleload ppolicy
database mdb
dbnosync
directory .
suffix "{BASE_DN}"
rootdn "{_ROOT_DN}"
rootpw "{_ROOT_PASSWORD}"
access to attrs=userPassword by * auth
access to * by dn.exact="{BIND_DN}" read by * auth
overlay ppolicy
"""


class Slapd:
    """With `certificate=None`, the server offers no TLS."""

    def __init__(self, certificate):
        self._program, self._user = find_system_tool("slapd"), "openldap" if os.geteuid() == 0 else None
        self.directory = Path(tempfile.mkdtemp(prefix="ophtha-slapd-"))
        self._port, self._tls_port = find_free_port(), find_free_port()
        self.url, self.tls_url = f"ldap://{LOOPBACK}:{self._port}", f"ldaps://{LOOPBACK}:{self._tls_port}"
        lines = [
            f"include /etc/ldap/schema/{name}.schema" for name in ("core", "cosine", "inetorgperson", "nis")
        ]
        for number, (name, definition) in enumerate(_ATTRIBUTE_TYPES.items()):
            lines.append(f"attributetype ( 2.999.{number} NAME '{name}' {definition} )")
        if certificate:
            for directive, suffix in (("TLSCertificateFile", ".crt"), ("TLSCertificateKeyFile", ".key")):
                lines.append(f"{directive} {shutil.copy(certificate.with_suffix(suffix), self.directory)}")
        (self.directory / "slapd.conf").write_text("\n".join(lines) + _CONFIGURATION)
        for path in (self.directory, *self.directory.iterdir()) if self._user else ():
            shutil.chown(path, self._user)
        self._urls = f"{self.url} {self.tls_url}" if certificate else self.url
        self.start_server()
        self.add_entry(BASE_DN, "domain")
        self.add_entry(BIND_DN, "person", sn="ophtha", userPassword=BIND_PASSWORD)
        for group in (REVIEWERS, ADMINISTRATORS):
            self.add_entry(group, "groupOfNames", member=BASE_DN)

    def start_server(self):
        command = [self._program, "-f", "slapd.conf", "-h", self._urls, "-d", "stats"]
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(command, user=self._user, cwd=self.directory, stderr=log)
        wait_until(lambda: self.process.poll() is not None or is_listening(self._port))
        assert self.process.poll() is None, self.read_log()

    def stop_server(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.stop_server()
        shutil.rmtree(self.directory)

    def read_log(self):
        return (self.directory / "log").read_text(errors="replace")

    def add_entry(self, dn, object_class, **attributes):
        self.apply_change(
            dn,
            "add",
            *attributes.items(),
            *(("objectClass", name) for name in (object_class, "extensibleObject")),
        )
        return dn

    def add_user(self, name, group=REVIEWERS, dn=None, **attributes):
        """Add a user who is a `member` of `group`, and return the distinguished name."""
        dn = dn or f"cn={name},{BASE_DN}"
        defaults = {"sAMAccountName": name, "sn": name, "userPassword": USER_PASSWORD}
        self.add_entry(dn, "inetOrgPerson", **defaults | attributes)
        if group:
            self.modify_entry(group, "add", "member", dn)
        return dn

    def modify_entry(self, dn, operation, attribute, value):
        self.apply_change(dn, "modify", (operation, attribute), (attribute, value))

    def apply_change(self, dn, change_type, *fields):
        lines = []
        for name, value in (("dn", dn), ("changetype", change_type), *fields):
            is_plain = (
                isinstance(value, str) and value.isascii() and value.isprintable() and value == value.strip()
            )
            data = value.encode() if isinstance(value, str) else value
            lines.append(f"{name}: {value}" if is_plain else f"{name}:: {base64.b64encode(data).decode()}")
        command = [find_system_tool("ldapmodify"), "-x", "-H", self.url, "-D", _ROOT_DN, "-w", _ROOT_PASSWORD]
        subprocess.run(command, input="\n".join(lines), text=True, check=True, stdout=subprocess.DEVNULL)


def build_ldap_section(server, certificates, **overrides):
    return {
        "urls": [server.tls_url],
        "authorities": str(certificates / "authority.crt"),
        "bind_dn": BIND_DN,
        "bind_password": BIND_PASSWORD,
        "base_dn": BASE_DN,
        "reviewer_groups": [REVIEWERS],
        "administrator_groups": [ADMINISTRATORS],
        "timeout_seconds": 60,
    } | overrides
