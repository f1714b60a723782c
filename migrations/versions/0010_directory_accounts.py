"""An account's full name, its LDAP entry, and the lock under which account names are assigned."""

import sqlalchemy as sa
from alembic import op

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.add_column("accounts", sa.Column("full_name", sa.Text(), nullable=False, server_default=""))
    op.add_column("accounts", sa.Column("directory_id", sa.Text()))
    op.create_index(op.f("ix_accounts_directory_id"), "accounts", ["directory_id"], unique=True)
    op.execute("INSERT INTO locks (name) VALUES ('accounts')")
