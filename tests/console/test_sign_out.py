"""Sign-out works in every state, and only from the console's own pages."""

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect

from ophtha_daemon.console.app import create_app
from ophtha_daemon.demo.pacs import LOOPBACK
from tests.console.clients import add_account, fill_sign_in_form, open_console, open_page
from tests.console.test_access import is_signed_in
from tests.support.servers import Postgres


def click_sign_out(page):
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible(timeout=60_000)


def assert_cookies_are_invalid(page, cookies):
    page.context.add_cookies(cookies)
    assert page.goto("/account").url.endswith("/sign-in?then=%2Faccount")


def test_sign_out_from_a_tab_with_a_stale_token(page):
    other_tab = page.context.new_page()
    other_tab.goto("/")
    click_sign_out(other_tab)
    fill_sign_in_form(other_tab, "admin")
    cookies = page.context.cookies()
    click_sign_out(page)
    assert_cookies_are_invalid(page, cookies)


def test_sign_out_during_a_database_outage(browser, make_harness, start_server, caplog):
    server = start_server(Postgres(is_durable=False))
    home = make_harness(database={"url": server.create_database()}).home
    with open_console(home) as url, browser.new_context(base_url=url) as context:
        page = context.new_page()
        fill_sign_in_form(page, add_account(home))
        cookies = context.cookies()
        server.stop_server()
        try:
            assert page.reload().status == 503
            click_sign_out(page)
            assert_cookies_are_invalid(page, cookies)
        finally:
            server.start_server()
    assert "the sign-out of admin is not in the audit trail" in caplog.text


def test_form_on_another_site_does_not_sign_out(browser, harness):
    with open_console(harness.home) as url, open_page(browser, url) as page:
        fill_sign_in_form(page, add_account(harness.home))
        # The browser withholds the cookie from another host's form, and sends it from another port's.
        for origin in ("http://localhost:8", f"http://{LOOPBACK}:8"):
            page.route(
                f"{origin}/*",
                lambda route: route.fulfill(content_type="text/html", body="<form method=post>"),
            )
            for path in ("sign-out", "sign-in", "nowhere"):
                page.goto(origin)
                with page.expect_navigation():
                    page.locator("form").evaluate(
                        "(form, url) => { form.action = url; form.submit() }", url + path
                    )
                assert page.goto("/account").url == f"{url}account", (origin, path)


@pytest.mark.parametrize(
    ("headers", "is_accepted"),
    [
        ({"Origin": "http://testserver"}, True),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, True),
        ({"Origin": "http://testserver:8"}, False),
        ({"Origin": "null"}, False),
        ({}, False),
        ({"Origin": "https://testserver", "Sec-Fetch-Site": "cross-site"}, False),
    ],
)
def test_sign_out_without_a_token_requires_the_same_origin(client, headers, is_accepted):
    response = client.post("/sign-out", headers=headers | {"X-CSRF-Token": "stale"}, follow_redirects=False)
    assert response.status_code == (303 if is_accepted else 403)
    assert is_signed_in(client) is not is_accepted


def test_sign_out_after_a_restart_shows_the_sign_in_form(harness, client):
    restarted = TestClient(create_app(harness.home), cookies=dict(client.cookies))
    assert restarted.post("/sign-out", headers={"Sec-Fetch-Site": "same-origin"}).url.path == "/sign-in"
