"""Sign-offs, and the revisions that carry them."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column(
        "revisions", sa.Column("is_signed", sa.Boolean(), nullable=False, server_default=sa.false())
    )
    op.add_column("analyses", sa.Column("unfiltered_results", sa.JSON(none_as_null=True)))
    op.add_column("analyses", sa.Column("study_attributes", sa.JSON()))
    op.create_table(
        "sign_offs",
        sa.Column("revision_id", sa.Integer(), nullable=False),
        sa.Column("exam_id", sa.Integer(), nullable=False),
        sa.Column("number", sa.Integer(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("signer_name", sa.Text(), nullable=False),
        sa.Column("signed_at", sa.DateTime(), nullable=False),
        sa.Column("eyes", sa.JSON(), nullable=False),
        *(
            sa.ForeignKeyConstraint(
                [column], [target], name=op.f(f"fk_sign_offs_{column}"), ondelete="CASCADE"
            )
            for column, target in (("revision_id", "revisions.id"), ("exam_id", "exams.id"))
        ),
        sa.PrimaryKeyConstraint("revision_id", name=op.f("pk_sign_offs")),
        sa.UniqueConstraint("exam_id", "number", name=op.f("uq_sign_offs_exam_id_number")),
    )
