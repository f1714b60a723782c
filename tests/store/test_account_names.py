"""Full names of accounts, and the migration that added them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.config import RAISE
from pydicom.valuerep import PersonName
from sqlalchemy import text

from ophtha_daemon.core.person_names import build_person_name
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.store import accounts, backup
from ophtha_daemon.store.database import migrate_schema
from ophtha_daemon.store.tables import Role
from tests.console.clients import PASSWORD
from tests.console.test_access import run_users_command


def get_person_name(harness, name):
    with harness.home.database.begin_read() as session:
        return accounts.get_person_name(session, name)


def test_full_name_is_set_and_changed_by_commands(make_harness):
    harness = make_harness()
    run_users_command(harness, "add", "reader", "--full-name", "van der Berg, Zoë", stdin=PASSWORD)
    assert get_person_name(harness, "reader") == "van der Berg^Zoë"
    assert "local   van der Berg, Zoë" in harness.run_command("users", "list")
    for full_name, expected in {
        " Family ^ Given ": "Family^Given",
        "Given  Family": "Given Family^",
        "山田\N{FULLWIDTH COMMA}太郎": "山田^太郎",
        "x" * 63: "x" * 63 + "^",
        "": "reader^",
    }.items():
        harness.run_command("users", "full-name", "reader", full_name)
        assert get_person_name(harness, "reader") == expected
    for full_name in ("a, b, c", "a\\b", "a=b", "x" * 64):
        with pytest.raises(OphthaError, match="Family, Given"):
            harness.run_command("users", "full-name", "reader", full_name)
    assert get_person_name(harness, "removed") == "removed^"


NAME_COMPONENTS = st.text(st.sampled_from("aé^=\\ \0\n") | st.characters(), min_size=1, max_size=90)


@given(NAME_COMPONENTS, NAME_COMPONENTS)
def test_any_directory_attributes_give_a_valid_person_name(family, given_name):
    value = build_person_name(f"A{family}", given_name)
    assert len(PersonName(value, validation_mode=RAISE).components) == 1
    assert value.count("^") == 1 and not set(value) & set("\\\0\n")


def test_the_migration_preserves_accounts(harness):
    with harness.home.database.begin_write() as session:
        password_hash = accounts.add_account(session, "template", Role.REVIEWER, PASSWORD).password_hash
    with harness.home.database.writer.begin() as connection:
        backup.drop_schema(connection)
        migrate_schema(connection, "0009")
        statement = text(
            "INSERT INTO accounts VALUES (:name, 'administrator', :hash, '2026-01-05 09:00:00.000000')"
        )
        connection.execute(statement, [{"name": name, "hash": password_hash} for name in ("first", "second")])
        migrate_schema(connection)
    with harness.home.database.begin_write() as session:
        account = accounts.get_account(session, "first")
        assert account.role is Role.ADMINISTRATOR and accounts.verify_password(account, PASSWORD)
        assert accounts.get_person_name(session, "second") == "second^"
        assert accounts.save_directory_account(session, "id", "First", Role.REVIEWER, "").name == "first-2"
