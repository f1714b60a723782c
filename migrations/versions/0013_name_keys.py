"""Name keys with more spellings, and indexes for the worklist's filters."""

import sqlalchemy as sa
from alembic import op

from ophtha_daemon.core.names import build_name_key

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    connection = op.get_bind()
    latest = "SELECT max(id) FROM images WHERE exam_id IS NOT NULL GROUP BY exam_id"
    names = connection.execute(sa.text(f"SELECT exam_id, patient_name FROM images WHERE id IN ({latest})"))
    if keys := [{"id": exam_id, "key": build_name_key(name)} for exam_id, name in names]:
        connection.execute(sa.text("UPDATE exams SET name_key = :key WHERE id = :id"), keys)
    for columns in (["is_reviewed", "standing", "task", "id"], ["is_reviewed", "standing", "date"]):
        op.create_index(op.f(f"ix_exams_{'_'.join(columns)}"), "exams", columns)
