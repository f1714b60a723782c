import datetime

from ophtha_daemon.demo.objects import Study
from tests.support.harness import build_peer, make_noise
from tests.support.mock_peers import MinimalArchive


def test_fetch_skips_an_erased_study(make_harness, database, start_server):
    harness = make_harness(database=database, peers=[build_peer(start_server(MinimalArchive()))])
    fetch_command = "fetch", "--since", datetime.date.today(), "--dry-run"
    harness.receive_images(Study("P1", uid="2.25.1").build_photograph(make_noise()))
    assert "would be fetched: 1." in harness.run_command(*fetch_command)
    harness.run_command("purge", "--patient", "P1")
    assert "would be fetched: 0." in harness.run_command(*fetch_command)
