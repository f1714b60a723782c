"""Sign-in and session rechecks against a real OpenLDAP server."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from ophtha_daemon.console.app import create_app
from ophtha_daemon.demo.pacs import LOOPBACK
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import accounts
from tests.console.clients import (
    PASSWORD,
    add_account,
    create_user_client,
    fill_sign_in_form,
    open_console,
    open_page,
    submit_sign_in,
)
from tests.console.test_access import FakeClock, is_signed_in, run_users_command
from tests.support.slapd import (
    ADMINISTRATORS,
    BASE_DN,
    BIND_PASSWORD,
    REVIEWERS,
    USER_PASSWORD,
    Slapd,
    build_ldap_section,
)


class Console:
    def __init__(self, harness):
        self.harness, self.home, self.clock = harness, harness.home, FakeClock()
        self.app = create_app(harness.home, self.clock)

    def try_sign_in(self, name, password=USER_PASSWORD):
        return submit_sign_in(TestClient(self.app), name, password)

    def get_status(self, name, password=USER_PASSWORD):
        return self.try_sign_in(name, password).status_code

    def sign_in(self, name):
        client = TestClient(self.app, follow_redirects=False)
        assert submit_sign_in(client, name, USER_PASSWORD).status_code == 303, name
        return client

    def list_users(self, *keys):
        return [tuple(user[key] for key in keys) for user in self.harness.run_json("users", "list")["users"]]

    def list_authors(self, action="sign in"):
        events = self.harness.run_json("audit")["events"]
        return [event["author"] for event in events if event["action"] == action]


@pytest.fixture
def slapd(start_server, certificates):
    return start_server(Slapd(certificates / "pacs"))


@pytest.fixture
def make_console(make_harness, slapd, certificates):
    def create_console(database=None, **overrides):
        section = build_ldap_section(slapd, certificates, **overrides)
        return Console(make_harness(database=database or {}, ldap=section))

    return create_console


@pytest.fixture
def console(make_console):
    return make_console()


def test_directory_user_signs_in_with_a_browser(browser, slapd, console):
    slapd.add_user("reader", sn="Müller", givenName="Zoë")
    with open_console(console.home) as url, open_page(browser, url) as page:
        fill_sign_in_form(page, "EXAMPLE\\Reader", USER_PASSWORD)
        page.goto("/account")
        expect(page.locator("main")).to_contain_text("You are reader (Müller, Zoë), a reviewer.")
        expect(page.locator("input[type=password]")).to_have_count(0)


def test_every_form_of_a_name_is_one_author(slapd, make_console, database):
    guid = bytes(range(240, 256))
    slapd.add_user("Reader", userPrincipalName="first.last@mail.example", objectGUID=guid, givenName="A")
    console = make_console(database)
    names = [" READER ", "EXAMPLE\\reader", "reader@Example.ORG", "First.Last@mail.example"]
    with ThreadPoolExecutor() as executor:
        assert set(executor.map(console.get_status, names)) == {303}
    assert console.list_authors() == ["reader"] * 4
    assert console.list_users("name", "source", "full_name") == [("reader", "directory", "Reader, A")]
    assert console.get_status("reader@another.example") == 401


def test_start_tls_precedes_every_bind(slapd, make_console):
    slapd.add_user("reader", uid="posix-name")
    offset = len(slapd.read_log())
    make_console(urls=[slapd.url], name_attribute="uid").sign_in("posix-name")
    binds = [line for line in slapd.read_log()[offset:].splitlines() if "mech=SIMPLE" in line]
    assert any("cn=reader" in line for line in binds) and not any(line.endswith(" ssf=0") for line in binds)


def test_server_without_start_tls_receives_no_bind(start_server, certificates, make_harness, caplog):
    server = start_server(Slapd(None))
    offset = len(server.read_log())
    console = Console(make_harness(ldap=build_ldap_section(server, certificates, urls=[server.url])))
    assert console.get_status("reader") == 503
    assert "does not offer StartTLS" in caplog.text and " BIND " not in server.read_log()[offset:]


@pytest.mark.parametrize(
    ("certificate", "authority", "expected"),
    [
        ("stranger", "authority", "self-signed"),
        ("expired", "authority", "expired"),
        ("wrong-host", "legacy-authority", "mismatch"),
    ],
)
def test_untrusted_server_receives_no_bind(
    start_server, certificates, make_harness, caplog, certificate, authority, expected
):
    server = start_server(Slapd(certificates / certificate))
    offset = len(server.read_log())
    overrides = {"urls": [server.tls_url, server.url], "authorities": str(certificates / f"{authority}.crt")}
    assert (
        Console(make_harness(ldap=build_ldap_section(server, certificates, **overrides))).get_status("a")
        == 503
    )
    assert caplog.text.count("is not trusted") == 2 and expected in caplog.text
    assert " BIND " not in server.read_log()[offset:]


def test_referrals_are_not_followed(slapd, make_console):
    slapd.add_user("reader")
    with socket.create_server((LOOPBACK, 0)) as listener:
        reference = f"ldap://{LOOPBACK}:{listener.getsockname()[1]}/ou=remote,{BASE_DN}"
        remote_dn = slapd.add_entry(f"ou=remote,{BASE_DN}", "referral", ref=reference)
        make_console(administrator_groups=[f"cn=group,{remote_dn}"]).sign_in("reader")
        assert make_console(base_dn=remote_dn).get_status("reader") == 503
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_each_type_of_membership_gives_a_role(slapd, console):
    slapd.add_user("a-member")
    slapd.add_user("b-member-of", group=None, memberOf=REVIEWERS.upper().replace(",", ", "))
    slapd.modify_entry(REVIEWERS, "add", "uniqueMember", slapd.add_user("c-unique", group=None))
    slapd.add_user("d-posix", group=None)
    slapd.modify_entry(REVIEWERS, "add", "memberUid", "d-posix")
    slapd.add_user("e-both", memberOf=ADMINISTRATORS)
    for name in ("a-member", "b-member-of", "c-unique", "d-posix", "e-both"):
        console.sign_in(name)
    assert console.list_users("role") == [("reviewer",)] * 4 + [("administrator",)]


def test_user_outside_the_groups_gets_no_account(slapd, console):
    slapd.add_user("visitor", group=None, memberOf=f"cn=Other,{BASE_DN}")
    assert console.get_status("visitor", "a guess") == 401
    response = console.try_sign_in("visitor")
    assert response.status_code == 403 and "in none of" in response.text
    assert console.list_users("name") == []


def test_blank_password_is_never_sent(slapd, console):
    dn = slapd.add_user("reader")
    for password in ("", " \t", "\0", f"{USER_PASSWORD}\0"):
        assert console.get_status("reader", password) == 401
    assert f'BIND dn="{dn}"' not in slapd.read_log()
    console.sign_in("reader")
    assert f'BIND dn="{dn}"' in slapd.read_log()


def test_password_is_sent_unchanged(slapd, console):
    slapd.add_user("reader", userPassword=" ﬁve² cafe\u0301 ")
    assert console.get_status("reader", " ﬁve² cafe\u0301 ") == 303


def test_name_is_literal_text(slapd, console):
    slapd.add_user("reader")
    names = [
        "*",
        "read*",
        "reader)(sn=*",
        "*)(|(cn=*",
        "x\\\\72eader",
        "reader\0",
        "\\",
        "",
        "r" * 300,
        "*@example.org",
    ]
    for name in (*names, f"cn=reader,{BASE_DN}"):
        assert console.get_status(name) == 401, name
    slapd.add_user("o'é (b*)", dn=f"cn=O'é\\, B (a\\+b),{BASE_DN}")
    console.sign_in("O'E\u0301 (b*)")
    assert console.list_users("name") == [("o_é__b__",)]


def test_name_of_several_entries_is_rejected(slapd, console):
    slapd.add_user("reader")
    console.sign_in("reader")
    slapd.add_user("reader", dn=f"cn=duplicate,{BASE_DN}")
    assert console.get_status("reader") == 401


def test_directory_user_gets_no_current_or_former_local_name(slapd, console):
    for name in ("admin", "former", "daemon"):
        slapd.add_user(name)
    local_client = create_user_client(console.home, app=console.app)
    create_user_client(console.home, "former", app=console.app)
    run_users_command(console.harness, "remove", "former")
    assert console.get_status("admin") == console.get_status("EXAMPLE\\admin", PASSWORD) == 401
    for name in ("EXAMPLE\\admin", "former", "daemon"):
        console.sign_in(name)
    assert console.list_users("name", "role") == [
        ("admin", "administrator"),
        *((f"{name}-2", "reviewer") for name in ("admin", "daemon", "former")),
    ]
    assert is_signed_in(local_client)


def test_directory_account_cannot_become_local(slapd, console):
    slapd.add_user("reader")
    client = console.sign_in("reader")
    for command, *arguments in (
        ["add"],
        ["password"],
        ["remove"],
        ["role", "administrator"],
        ["full-name", "A"],
    ):
        with pytest.raises(OphthaError, match="directory user"):
            run_users_command(console.harness, command, "READER", *arguments, stdin=PASSWORD)
    response = client.post("/account", data={"current": USER_PASSWORD, "new": PASSWORD, "repeated": PASSWORD})
    assert response.status_code == 400
    console.home.settings = console.home.settings.model_copy(
        update={"ldap": type(console.home.settings.ldap)()}
    )
    assert {console.get_status("reader", password) for password in ("", PASSWORD, USER_PASSWORD)} == {401}


def test_author_follows_the_entry_and_not_its_name(slapd, console):
    dn = slapd.add_user("reader", givenName="A")
    first_client = console.sign_in("reader")
    slapd.modify_entry(dn, "replace", "sAMAccountName", "renamed")
    slapd.modify_entry(dn, "replace", "sn", "Renamed")
    slapd.add_user("reader", dn=f"cn=Successor,{BASE_DN}")
    console.sign_in("renamed")
    console.sign_in("reader")
    assert console.list_authors() == ["reader", "reader", "reader-2"]
    with console.home.database.begin_read() as session:
        assert [accounts.get_person_name(session, name) for name in ("reader", "reader-2")] == [
            "Renamed^A",
            "Successor^",
        ]
    console.clock.seconds += 60
    assert not is_signed_in(first_client)


def test_directory_changes_end_sessions_within_a_minute(slapd, console):
    changes = [
        ("userAccountControl", "514"),
        ("accountExpires", "132000000000000000"),
        ("pwdAccountLockedTime", "000001010000Z"),
        ("nsAccountLock", "TRUE"),
        ("pwdLastSet", "133000000000000001"),
    ]
    enabled = {
        "userAccountControl": "512",
        "accountExpires": str(2**63 - 1),
        "pwdLastSet": "133000000000000000",
    }
    names = [*(attribute for attribute, _ in changes), "removed", "deleted", "unchanged"]
    dns = {name: slapd.add_user(name, **enabled) for name in names}
    clients = {name: console.sign_in(name) for name in names}
    for attribute, value in changes:
        slapd.modify_entry(dns[attribute], "replace", attribute, value)
    slapd.modify_entry(REVIEWERS, "delete", "member", dns["removed"])
    slapd.apply_change(dns["deleted"], "delete")
    console.clock.seconds += 60
    assert [name for name in names if is_signed_in(clients[name])] == ["unchanged"]
    assert console.get_status("userAccountControl") == console.get_status("removed") == 403


def test_role_change_reaches_an_open_session(slapd, console):
    dn = slapd.add_user("reader", memberOf=ADMINISTRATORS)
    client = console.sign_in("reader")
    slapd.modify_entry(dn, "delete", "memberOf", ADMINISTRATORS)
    log_length = len(slapd.read_log().split("ACCEPT"))
    assert "an administrator" in client.get("/account").text
    assert len(slapd.read_log().split("ACCEPT")) == log_length
    console.clock.seconds += 60
    assert "a reviewer" in client.get("/account").text
    assert console.list_authors("change role") == ["daemon"]


def test_outage_has_its_own_message_and_throttles_no_one(slapd, console, caplog):
    slapd.add_user("reader")
    slapd.stop_server()
    for _ in range(21):
        response = console.try_sign_in("reader")
        assert response.status_code == 503 and "directory is unavailable" in response.text
    assert "Connection refused" in caplog.text
    assert not any(secret in caplog.text for secret in ("reader", USER_PASSWORD, BIND_PASSWORD))
    assert is_signed_in(create_user_client(console.home, app=console.app))
    slapd.start_server()
    console.sign_in("reader")


def test_session_survives_an_outage_for_15_minutes(slapd, console):
    slapd.add_user("reader")
    client = console.sign_in("reader")
    slapd.stop_server()
    console.clock.seconds += 14 * 60
    assert is_signed_in(client)
    console.clock.seconds += 60
    assert not is_signed_in(client)


def test_local_administrator_signs_in_while_directory_requests_hang(make_console):
    request_count = 45  # The console has 40 worker threads.
    with socket.create_server((LOOPBACK, 0), backlog=request_count) as listener:
        console = make_console(urls=[f"ldaps://{LOOPBACK}:{listener.getsockname()[1]}"])
        add_account(console.home)
        listener.settimeout(60)
        with TestClient(console.app) as client, ThreadPoolExecutor(request_count) as executor:
            submit_sign_in(client)
            form = {"name": "reader", "password": USER_PASSWORD, "csrf_token": client.headers["X-CSRF-Token"]}
            futures = [executor.submit(client.post, "/sign-in", data=form) for _ in range(request_count)]
            connections = [listener.accept()[0] for _ in futures]
            assert submit_sign_in(client).status_code == 303 and is_signed_in(client)
            assert not any(future.done() for future in futures)
            for connection in connections:
                connection.close()
            assert {future.result().status_code for future in futures} == {503}


def test_frozen_server_times_out(slapd, make_console, caplog):
    slapd.process.send_signal(signal.SIGSTOP)
    assert make_console(urls=[slapd.tls_url, slapd.url], timeout_seconds=0.1).get_status("reader") == 503
    assert caplog.text.count("no response within 0.1 s") == 2


def test_second_server_is_used_when_the_first_fails(slapd, make_console):
    slapd.add_user("reader")
    make_console(urls=[slapd.url.replace("ldap:", "ldaps:"), slapd.tls_url]).sign_in("reader")


def test_all_forms_of_a_name_share_one_throttle(slapd, console):
    dn = slapd.add_user("reader", userPrincipalName="alias@mail.example")
    for name in ("reader", "READER", "A\\reader", "reader@example.org", "alias@mail.example"):
        assert console.get_status(name, "a guess") == 401
    assert console.get_status("B\\reader") == 429
    assert slapd.read_log().count(f'BIND dn="{dn}"') == 5
    console.clock.seconds += 16
    console.sign_in("reader")
    assert [console.get_status(f"typo{number}") for number in range(16)] == [401] * 15 + [429]
    assert "typo" not in console.harness.run_command("audit")
