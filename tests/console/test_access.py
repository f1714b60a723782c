import re

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient
from typer.testing import CliRunner

from ophtha_daemon.cli import app as commands
from ophtha_daemon.console.app import create_app
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store.tables import Account, Role
from tests.console.clients import BROWSER_HEADERS, PASSWORD, add_account, create_user_client, submit_sign_in


class FakeClock:
    seconds = 0.0

    def __call__(self):
        return self.seconds


def run_users_command(harness, *arguments, stdin=None):
    argv = ["--home", str(harness.home.directory), "users", *arguments]
    return CliRunner().invoke(commands, argv, input=stdin, catch_exceptions=False).stdout


def is_signed_in(client):
    return client.get("/").status_code == 200


def iter_routes(app):
    for route in iter_route_contexts(app.routes):
        if route.path not in ("/sign-in", "/sign-out", "/static"):
            yield from ((method, re.sub(r"\{.*?\}", "1", route.path)) for method in route.methods)


def test_every_route_needs_a_sign_in(harness):
    app = create_app(harness.home)
    app.get("/added-later")(lambda: "patient data")
    anonymous_client, routes = TestClient(app, follow_redirects=False), list(iter_routes(app))
    assert {("GET", "/"), ("GET", "/exams/1"), ("GET", "/added-later")} < set(routes)
    for method, path in routes:
        assert anonymous_client.request(method, path).status_code == 401, path
        assert (
            anonymous_client.request(method, path, headers=BROWSER_HEADERS)
            .headers["location"]
            .startswith("/sign-in")
        )


def test_every_action_requires_the_session_csrf_token(harness, client):
    actions = [(method, path) for method, path in iter_routes(client.app) if method not in ("GET", "HEAD")]
    assert len(actions) > 5
    other_client = create_user_client(harness.home, "reviewer", app=client.app)
    for token in ("", other_client.headers["X-CSRF-Token"]):
        for method, path in actions:
            assert client.request(method, path, headers={"X-CSRF-Token": token}).status_code == 403, path
    assert submit_sign_in(TestClient(client.app), csrf_token="").status_code == 403


@pytest.mark.parametrize("path", ["/", "/sign-in", "/nowhere", "/exams/1", "/?page=0"])
def test_responses_forbid_caching_framing_and_external_resources(client, path):
    response = client.get(path, headers=BROWSER_HEADERS)
    assert response.headers["Cache-Control"] == "no-store"
    policy = response.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert not re.search(r'(src|href)="(https?:)?//', response.text)


def test_exception_message_is_neither_displayed_nor_logged(client, caplog):
    client.app.get("/broken")(lambda: int("SECRET^PATIENT"))
    response = client.get("/broken", headers=BROWSER_HEADERS)
    assert response.status_code == 500 and "log says" in response.text and "ValueError" in caplog.text
    assert "SECRET" not in response.text + caplog.text


def test_oversized_form_is_rejected(harness):
    assert submit_sign_in(TestClient(create_app(harness.home)), password="x" * 2**21).status_code == 413


def test_sign_in_page_explains_how_to_add_the_first_account(harness):
    client = TestClient(create_app(harness.home))
    assert "ophtha users add" in client.get("/sign-in").text
    assert submit_sign_in(client, "admin", "admin").status_code == 401
    add_account(harness.home)
    assert "ophtha users add" not in client.get("/sign-in").text


@pytest.mark.parametrize("stdin", ["{}", "{}\n", "{} \r\n  \r\n", "\ufeff{}\r\n"])
def test_password_from_stdin_is_normalised(harness, stdin):
    run_users_command(harness, "add", "Réviseur", stdin=stdin.format("cafe\u0301 au lait"))
    assert (
        submit_sign_in(TestClient(create_app(harness.home)), " RÉVISEUR", "caf\u00e9 au lait").status_code
        == 303
    )
    assert [(user["name"], user["role"]) for user in harness.run_json("users", "list")["users"]] == [
        ("réviseur", "reviewer")
    ]
    with harness.home.database.begin_read() as session:
        assert session.get(Account, "réviseur").password_hash.startswith("$argon2id$")


@pytest.mark.parametrize(
    ("name", "stdin", "message"),
    [
        ("reviewer", "", "12 to 256"),
        ("reviewer", "a" * 20, "too easy"),
        ("reviewer", "two lines of\ntext in a file\n", "one line"),
        ("reviewer", PASSWORD.encode("utf-16"), "UTF-8"),
        ("two words", PASSWORD, "no space"),
        ("daemon", PASSWORD, "audit trail"),
        ("ADMIN", PASSWORD, "already"),
    ],
)
def test_invalid_account_is_rejected(harness, name, stdin, message):
    add_account(harness.home)
    with pytest.raises(OphthaError, match=message):
        run_users_command(harness, "add", name, stdin=stdin)
    assert len(harness.run_json("users", "list")["users"]) == 1


def test_sign_out_invalidates_a_copied_cookie(client):
    copy = TestClient(client.app, cookies=dict(client.cookies))
    assert is_signed_in(copy)
    client.post("/sign-out")
    assert not is_signed_in(client) and not is_signed_in(copy)


def test_password_change_invalidates_sessions(harness, client):
    run_users_command(harness, "password", "admin", stdin="some other words")
    assert not is_signed_in(client)
    assert submit_sign_in(client).status_code == 401
    assert submit_sign_in(client, password="some other words").status_code == 303


def test_removal_invalidates_sessions_of_a_recreated_account(harness, client):
    other = create_user_client(harness.home, app=client.app)
    run_users_command(harness, "remove", "admin")
    assert not is_signed_in(client)
    add_account(harness.home)
    assert not is_signed_in(other)


def test_password_change_requires_current_password_and_ends_other_sessions(harness, client):
    other = create_user_client(harness.home, app=client.app)
    form = {"current": PASSWORD, "new": "some other words", "repeated": "some other words"}
    assert "is wrong" in client.post("/account", data=form | {"current": "a guess"}).text
    assert "differ" in client.post("/account", data=form | {"repeated": "a slip"}).text
    assert is_signed_in(other)
    assert "is changed" in client.post("/account", data=form).text
    assert is_signed_in(client) and not is_signed_in(other)


def test_role_change_applies_to_the_next_request(harness):
    client = create_user_client(harness.home, role=Role.REVIEWER)
    actions = [path for method, path in iter_routes(client.app) if method == "POST"]
    guarded = [path for path in actions if path.startswith(("/operations", "/drift", "/models"))]
    assert {client.post(path).status_code for path in guarded} == {403}
    run_users_command(harness, "role", "admin", "administrator")
    assert 403 not in {client.post(path).status_code for path in guarded}


def test_session_expires_when_idle_and_after_12_hours(harness):
    clock = FakeClock()
    client = create_user_client(harness.home, app=create_app(harness.home, clock))
    clock.seconds += 29 * 60
    assert client.get("/urgent", headers={"X-Idle": "1"}).status_code == 200
    clock.seconds += 2 * 60
    assert not is_signed_in(client)
    submit_sign_in(client)
    for _ in range(24):
        clock.seconds += 29 * 60
        assert is_signed_in(client)
    clock.seconds += 29 * 60
    assert not is_signed_in(client)


def test_failed_attempts_back_off_per_account_across_addresses(harness):
    clock, name = FakeClock(), add_account(harness.home)
    app = create_app(harness.home, clock)

    def try_password(password, number):
        return submit_sign_in(TestClient(app, client=(f"desk{number}", 1)), name, password).status_code

    assert [try_password("a guess", number) for number in range(6)] == [401] * 5 + [429]
    assert try_password(PASSWORD, 7) == 429
    clock.seconds += 16
    assert try_password("a guess", 8) == 401
    clock.seconds += 16
    assert try_password(PASSWORD, 9) == 429
    clock.seconds += 16
    assert try_password(PASSWORD, 9) == 303


def test_password_reset_clears_the_throttle(harness):
    client, name = TestClient(create_app(harness.home, FakeClock())), add_account(harness.home)
    assert [submit_sign_in(client, name, "forgotten").status_code for _ in range(6)][-1] == 429
    run_users_command(harness, "password", name, stdin="some other words")
    assert submit_sign_in(client, name, "some other words").status_code == 303


def test_failed_attempts_are_throttled_per_address_without_recording_unknown_names(harness):
    client = TestClient(create_app(harness.home, FakeClock()))
    assert [submit_sign_in(client, f"typo{number}").status_code for number in range(21)] == [401] * 20 + [429]
    audit_log = harness.run_command("audit")
    assert audit_log.count("refuse sign-in") == 20 and "typo" not in audit_log


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("/exams/3?blind=1", "/exams/3?blind=1"),
        ("/?group=urgent", "/?group=urgent"),
        ("//example.invalid", "/"),
        ("/\\example.invalid", "/"),
        ("https://example.invalid/", "/"),
    ],
)
def test_sign_in_redirects_only_to_console_paths(client, then, expected):
    assert submit_sign_in(client, then=then).headers["location"] == expected


def test_access_is_audited_under_the_accounts_name(harness, client):
    client.get("/")
    client.post("/sign-out")
    events = [event["action"] for event in harness.run_json("audit")["events"] if event["author"] == "admin"]
    assert events == ["sign in", "view worklist", "sign out"]
