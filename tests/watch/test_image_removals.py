"""Images that Ophtha has sent to a PACS are listed for removal when they leave their exam."""

import pytest

from ophtha_daemon.store import removals
from tests.support.harness import make_noise
from tests.support.mock_peers import list_uids
from tests.watch.support import TODAY, VISIT


@pytest.fixture
def site(make_site, pacs, database):
    site = make_site(pacs, {"modality": "ivcm", "trusted": True}, database=database)
    site.write_frames(numbers=[1, 2])
    site.poll_directory()
    site.harness.close_exams()
    return site


def list_removals(site):
    with site.home.database.begin_read() as session:
        rows = removals.list_open_removals(session, 100)
        return [(row.exam.patient_id, row.destination, row.sop_instance_uid) for row in rows]


def overwrite_frame(site, seed):
    site.write_file(f"{VISIT}/frame1.bmp", make_noise(seed, (32, 32)))
    site.poll_directory()


def test_moved_file_is_listed_under_its_first_patient(site, pacs):
    site.deliver_all()
    (directory := site.directory / f"999/{TODAY}/OD").mkdir(parents=True)
    (site.directory / VISIT / "frame1.bmp").rename(directory / "frame1.bmp")
    site.poll_directory()
    output = site.harness.run_command("watch", "assign", site.list_held()[0]["group"], "--patient", "999")
    uid = pacs.received[0].SOPInstanceUID
    assert list_removals(site) == [("12345", "PACS", uid)] and uid in output


def test_overwritten_image_is_listed_until_it_is_stored_again(site, pacs):
    overwrite_frame(site, 7)
    assert not list_removals(site)  # The first version was never sent.
    for seed in (8, 7):
        site.harness.close_exams()
        site.deliver_all()
        overwrite_frame(site, seed)
    _, first_uid, second_uid = list_uids(pacs.received)
    assert [row[2] for row in list_removals(site)] == [first_uid, second_uid]
    site.harness.close_exams()
    site.deliver_all()
    assert [row[2] for row in list_removals(site)] == [second_uid]


def test_image_that_is_overwritten_during_its_transmission_is_listed(site, pacs):
    pacs.get_status = lambda _: overwrite_frame(site, 7) or 0
    site.deliver_all()
    assert list_removals(site) == [("12345", "PACS", pacs.received[0].SOPInstanceUID)]
