"""The `[ldap]` settings, and what `ophtha doctor` reports about them."""

from contextlib import closing

import pytest

from ophtha_daemon.core.settings import parse_settings
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.monitoring.check_results import FAILED, OK, WARNING
from ophtha_daemon.monitoring.doctor import run_checks
from ophtha_daemon.monitoring.ldap_checks import check_ldap
from tests.console.clients import add_account
from tests.support.slapd import BASE_DN, BIND_PASSWORD, Slapd, build_ldap_section

FROM_FILE = {"bind_password": "", "bind_password_file": "password.txt"}


@pytest.fixture(scope="module")
def slapd(certificates):
    with closing(Slapd(certificates / "pacs")) as server:
        server.add_user("first")
        server.add_user("second")
        yield server


@pytest.fixture
def make_home(make_harness, slapd, certificates):
    return lambda **overrides: make_harness(ldap=build_ldap_section(slapd, certificates, **overrides)).home


def test_doctor_checks_every_server_and_the_local_administrator(make_home, slapd, monkeypatch):
    monkeypatch.setenv("OPHTHA_LDAP__BIND_PASSWORD", BIND_PASSWORD)
    home = make_home(urls=[slapd.tls_url, slapd.url], bind_password="")
    results = list(run_checks(home.directory))
    assert [result.grade for result in results if result.name == "LDAP"] == [OK, OK, WARNING]
    assert BIND_PASSWORD not in f"{results} {home.settings!r} {home.settings.model_dump()}"
    add_account(home)
    assert [grade for grade, _ in check_ldap(home, True)] == [OK, OK]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"bind_password": "SECRET"}, "ldap.bind_dn or its password is wrong"),
        ({"bind_dn": "ophtha"}, "ldap.bind_dn or its password is wrong"),
        ({"base_dn": "dc=other"}, "does not hold ldap.base_dn"),
        ({"name_attribute": "uid"}, "check ldap.name_attribute"),
        ({"reviewer_groups": [f"cn=Misspelt,{BASE_DN}"]}, f'"cn=Misspelt,{BASE_DN}" does not exist'),
        ({"authorities": ""}, "not trusted"),
        ({"authorities": "absent.pem"}, "ldap.authorities is not a readable"),
        (FROM_FILE, "ldap.bind_password_file cannot be read"),
    ],
)
def test_misconfiguration_is_named(make_home, overrides, expected):
    [(grade, message)] = check_ldap(make_home(**overrides), False)
    assert grade is FAILED and expected in message and "SECRET" not in message


@pytest.mark.parametrize(
    ("content", "mode", "expected"),
    [
        (f"\ufeff{BIND_PASSWORD} \r\n\r\n".encode(), 0o600, "answers over verified TLS"),
        (BIND_PASSWORD.encode(), 0o644, "accessible to all users"),
        (BIND_PASSWORD.encode("utf-16"), 0o600, "not UTF-8"),
        (b"\n", 0o600, "wrong, empty or expired"),
    ],
)
def test_bind_password_file(make_home, content, mode, expected):
    home = make_home(**FROM_FILE)
    (home.directory / "password.txt").write_bytes(content)
    (home.directory / "password.txt").chmod(mode)
    assert expected in list(check_ldap(home, False))[-1][1]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"urls": ["ldapi:///"]}, "must be ldaps://"),
        ({"urls": ["ldaps://user:SECRET@host"]}, "must be ldaps://"),
        ({"urls": ["ldaps://host:70000"]}, "must be ldaps://"),
        ({"base_dn": ""}, "needs base_dn"),
        ({"reviewer_groups": [], "administrator_groups": []}, "needs base_dn, and reviewer_groups"),
        ({"reviewer_groups": ["Eye Clinic"]}, "must be a distinguished name"),
        ({"bind_password": ""}, "set bind_dn with"),
        ({"bind_password": "SECRET", "bind_password_file": "a"}, "set bind_dn with"),
        ({"name_attribute": "uid)(a"}, "ldap.name_attribute"),
    ],
)
def test_invalid_settings_are_rejected(slapd, certificates, overrides, expected):
    with pytest.raises(OphthaError, match=expected) as error:
        parse_settings({"ldap": build_ldap_section(slapd, certificates, **overrides)})
    assert "SECRET" not in str(error.value)


@pytest.mark.parametrize("password", ["123456", "null", '["a"]', '"quoted"'])
def test_bind_password_variable_is_not_parsed_as_json(monkeypatch, password):
    monkeypatch.setenv("OPHTHA_LDAP__BIND_PASSWORD", password)
    assert parse_settings({}).ldap.bind_password.get_secret_value() == password
