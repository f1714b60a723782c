"""The files of watched directories, their groups, and the outbox of their images."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "watched_directories",
        *_create_columns(sa.Text(), "directory", "inode", "error"),
        sa.Column("scanned_at", sa.DateTime()),
        sa.Column("waiting_count", sa.Integer(), nullable=False),
        sa.PrimaryKeyConstraint("directory", name=op.f("pk_watched_directories")),
    )
    op.create_table(
        "file_groups",
        sa.Column("id", sa.Integer(), nullable=False),
        *_create_columns(sa.Text(), "key", "directory", "patient_id", "reason"),
        sa.Column("date", sa.Date()),
        sa.Column("state", sa.String(24), nullable=False),
        sa.Column("patient", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_file_groups")),
        sa.UniqueConstraint("key", name=op.f("uq_file_groups_key")),
        sqlite_autoincrement=True,
    )
    references = {"image_id": "images.id", "group_id": "file_groups.id", "moved_image_id": "images.id"}
    op.create_table(
        "watched_files",
        sa.Column("id", sa.Integer(), nullable=False),
        *_create_columns(sa.Text(), "directory", "path", "parent_key", "origin_key"),
        *_create_columns(sa.Text(), "signature", "file_digest", "patient_id"),
        *_create_columns(sa.Text(), "path_key", "content_digest", "eye", nullable=True),
        *_create_columns(sa.Boolean(), "may_be_incomplete", "has_confocal_format", "is_purged"),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("date", sa.Date()),
        sa.Column("modality", sa.String(24)),
        *_create_columns(sa.Integer(), *references, nullable=True),
        *(
            sa.ForeignKeyConstraint(
                [column], [target], name=op.f(f"fk_watched_files_{column}"), ondelete="SET NULL"
            )
            for column, target in references.items()
        ),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_watched_files")),
        sa.UniqueConstraint("path_key", name=op.f("uq_watched_files_path_key")),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "image_deliveries",
        sa.Column("image_id", sa.Integer(), nullable=False),
        *_create_columns(sa.Text(), "destination", "error"),
        sa.Column("failed_at", sa.DateTime()),
        sa.ForeignKeyConstraint(
            ["image_id"], ["images.id"], name=op.f("fk_image_deliveries_image_id"), ondelete="CASCADE"
        ),
        sa.PrimaryKeyConstraint("image_id", "destination", name=op.f("pk_image_deliveries")),
    )
    for table, columns in {
        "file_groups": ("patient_id", "state"),
        "watched_files": ("parent_key", "content_digest", "patient_id", *references),
    }.items():
        for column in columns:
            op.create_index(op.f(f"ix_{table}_{column}"), table, [column])


def _create_columns(column_type: sa.types.TypeEngine, *names: str, nullable: bool = False) -> list[sa.Column]:
    return [sa.Column(name, column_type, nullable=nullable) for name in names]
