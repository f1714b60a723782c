"""Reviews stored when the last write won get their author's state, and the worklist follows."""

import datetime

import sqlalchemy as sa

from ophtha_daemon.store import backup
from ophtha_daemon.store.database import migrate_schema
from ophtha_daemon.store.tables import Exam, Review

# For each exam: the model's outcome, the hour of its report, and (author, outcome, page) of each review.
EXAMS = [
    ("negative", 0, [("a", "negative", "exam"), ("a", "positive", "exam"), ("b", "negative", "label")]),
    ("positive", 0, [("a", "negative", "label")]),
    ("positive", 0, [("a", "positive", "exam")]),
    ("positive", 23, [("a", "negative", "exam")]),
    ("negative", 0, [("a", "negative", "label"), ("a", "negative", "exam")]),
]


def insert_old_rows(connection):
    schema = sa.MetaData()
    schema.reflect(connection)

    def insert_row(table_name, hour=0, **values):
        """Required columns that `values` omits get an empty value."""
        table = schema.tables[table_name]
        for column in table.columns:
            if not (column.nullable or column.primary_key or column.server_default):
                is_time = isinstance(column.type, sa.DateTime)
                empty = (
                    [] if isinstance(column.type, sa.JSON) else None if is_time else column.type.python_type()
                )
                values.setdefault(column.name, datetime.datetime(2026, 1, 5, hour) if is_time else empty)
        return connection.execute(table.insert().values(values)).inserted_primary_key[0]

    bundle_id = insert_row("bundles", task="fk")
    for number, (result, report_hour, reviews) in enumerate(EXAMS):
        priority = 10 if result == "positive" else 70
        exam = {
            "exam_id": insert_row("exams", key=str(number), task="fk", standing=priority, is_reviewed=True)
        }
        image_ids = [insert_row("images", state="in_exam", eye="R", **exam)]
        revision_id = insert_row("revisions", image_ids=image_ids, **exam)
        analysis_id = insert_row("analyses", report_hour, revision_id=revision_id, mode="active")
        eye = exam | {"side": "R"}
        model = {"analysis_id": analysis_id, "bundle_id": bundle_id, "mode": "active", "task": "fk"}
        insert_row("eye_results", outcome=result, is_latest=True, **model, **eye)
        for hour, (author, outcome, page) in enumerate(reviews, 1):
            view = {"action": "view exam", "details": {"blind": page == "label"}}
            insert_row("events", hour, author=author, **view, **exam)
            flags = {"is_blind": page == "label" or report_hour > hour, "is_current": hour == len(reviews)}
            insert_row("reviews", hour, author=author, outcome=outcome, image_ids=image_ids, **flags, **eye)


def test_each_authors_latest_review_counts_and_only_a_seen_result_is_acknowledged(harness):
    with harness.home.database.writer.begin() as connection:
        backup.drop_schema(connection)
        migrate_schema(connection, "0006")
        insert_old_rows(connection)
        migrate_schema(connection)
    with harness.home.database.begin_read() as session:
        reviews = session.execute(sa.select(Review.is_current, Review.purpose).order_by(Review.id)).all()
        columns = Exam.worklist_priority, Exam.is_reviewed, Exam.is_labelled
        exams = session.execute(sa.select(*columns).order_by(Exam.id)).all()
    clinical, label = (True, "clinical"), (True, "labelling")
    assert reviews == [(False, "clinical"), clinical, label, label, clinical, clinical, label, clinical]
    assert exams == [
        (10, True, True),
        (10, False, True),
        (10, True, True),
        (10, False, True),
        (70, True, True),
    ]
