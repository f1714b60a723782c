from sqlalchemy import select, text

from ophtha_daemon.store import backup, worklist
from ophtha_daemon.store.database import migrate_schema
from ophtha_daemon.store.tables import Exam
from tests.store.test_missing_evidence_migration import INSERT_IMAGE


def test_stored_exams_are_searchable_by_the_new_spellings(harness):
    with harness.home.database.writer.begin() as connection:
        backup.drop_schema(connection)
        migrate_schema(connection, "0006")
        connection.execute(INSERT_IMAGE, {"state": "in_exam", "reason": "", "uid": "1"})
        for statement in (
            "INSERT INTO exams (id, key, task, patient_id, issuer, name_key) VALUES "
            "(1, '1', 'fk', 'A', '', 'søren 山田 太郎'), (2, '2', 'fk', 'B', '', 'without images')",
            "UPDATE images SET exam_id = 1, patient_name = 'Søren=山田^太郎'",
        ):
            connection.execute(text(statement))
        migrate_schema(connection)
    with harness.home.database.begin_read() as session:
        exam_filter = worklist.WorklistFilter(None, None, 0, "soren 太郎山田")
        assert worklist.count_by_priority(session, exam_filter, 10).total() == 1
        assert session.scalar(select(Exam.name_key).filter_by(id=2)) == "without images"
