"""The output and stored JSON of sign-offs and health-record messages, on exams that a release stored."""

import json

import pytest

from ophtha_daemon.analysis.worker import Worker
from tests.formats.conftest import SETTINGS_WITHOUT_PEERS, extract_and_upgrade_home
from tests.formats.snapshot import assert_snapshot, list_key_paths
from tests.support.signing import sign_exam

HL7_SETTINGS = '[[hl7]]\nhost = "record.example.org"\nport = 2575\n'  # No sender runs.


@pytest.fixture(scope="module")
def signed_release(tmp_path_factory):
    release = extract_and_upgrade_home("0.1.0", tmp_path_factory.mktemp("signed"))
    (release.directory / "ophtha.toml").write_text(SETTINGS_WITHOUT_PEERS + HL7_SETTINGS)
    worker = Worker(release.home)
    eyes = [result["eye"] for result in release.run_json_command("exams", "show", 2)["results"]]
    for outcome in ("negative", "positive"):
        sign_exam(release, 2, **dict.fromkeys(eyes, outcome))
        while worker.process_next_batch():
            pass
    statuses = release.execute_sql("SELECT status FROM record_messages WHERE exam_id = 2 ORDER BY object_id")
    assert statuses == [("final",), ("corrected",)]
    yield release
    release.home.database.engine.dispose()


def test_signed_exam_keys(signed_release):
    output = signed_release.run_json_command("exams", "show", 2)
    assert output["result_status"] == "corrected"
    assert_snapshot("json-exams-show-signed", list_key_paths(output))


def test_stored_keys(signed_release):
    queries = (
        "SELECT 'sign_offs.eyes', eyes FROM sign_offs",
        "SELECT 'record_messages.content', content FROM record_messages",
        "SELECT action, details FROM events WHERE action LIKE '%sign%off'",
    )
    lines = [
        f"{name}: {path}"
        for query in queries
        for name, value in signed_release.execute_sql(query)
        for path in list_key_paths(json.loads(value))
    ]
    assert_snapshot("stored-sign-offs", lines)
