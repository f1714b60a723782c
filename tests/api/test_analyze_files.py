"""`analyze_files` and `list_exams`, and the commands that call them."""

import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ophtha_daemon import api
from ophtha_daemon.datasets.modality_recognition import is_fundus_photograph
from ophtha_daemon.demo.objects import Study
from ophtha_daemon.demo.phantoms import cornea, retina
from tests.api.documented_examples import list_examples
from tests.support import degradations, real_images
from tests.support.harness import make_photograph


@pytest.fixture
def harness(make_harness, bundles):
    return make_harness().activate_bundles(bundles["glaucoma"])


@pytest.fixture
def photographs(write_image, tmp_path):
    write_image("photographs/IMG_001.png", pixels=make_photograph("advanced"))
    write_image("photographs/IMG_002.png", pixels=make_photograph("none"))
    write_image("photographs/IMG_003.png", pixels=degradations.add_defocus(make_photograph(), 0.02))
    write_image("photographs/IMG_004.png", pixels=degradations.to_grey(make_photograph()))
    return tmp_path / "photographs"


def test_numbered_photographs_are_separate_exams_without_a_modality(harness, photographs):
    listing = api.analyze_files(photographs, harness.home.directory)
    assert [(exam.patient_id, exam.images, exam.results[0].outcome) for exam in listing.exams] == [
        ("IMG_001.png", 1, api.Outcome.ADVANCED),
        ("IMG_002.png", 1, api.Outcome.NONE),
        ("IMG_003.png", 1, api.Outcome.UNGRADABLE),
    ]
    assert [(file.path.name, file.reason_code) for file in listing.skipped] == [("IMG_004.png", "not_dicom")]
    explicit = api.analyze_files([photographs], harness.home.directory, modality="fundus")
    assert [(exam.patient_id, exam.results[0].outcome) for exam in explicit.exams[:3]] == [
        (exam.patient_id, exam.results[0].outcome) for exam in listing.exams
    ]


def test_site_routes_apply_to_dicom_files_only(make_harness, bundles, photographs):
    harness = make_harness(routes=[{"treat_as": "ignore"}]).activate_bundles(bundles["glaucoma"])
    Study("P1").build_photograph(make_photograph()).save_as(photographs / "1.dcm", enforce_file_format=True)
    listing = api.analyze_files([photographs / "1.dcm", photographs / "IMG_002.png"], harness.home.directory)
    assert [exam.patient_id for exam in listing.exams] == ["IMG_002.png"]
    assert [file.reason for file in listing.skipped] == ["ignored by route 1"]


def test_out_writes_one_pdf_or_names_the_pdf_of_every_exam(harness, photographs, tmp_path):
    pdf_path = tmp_path / "single" / "report.PDF"
    assert f"PDF: {pdf_path}" in harness.run_command(
        "analyze", photographs / "IMG_001.png", "--out", pdf_path
    )
    assert list(pdf_path.parent.iterdir()) == [pdf_path]
    assert (content := pdf_path.read_bytes()).startswith(b"%PDF")
    assert pdf_path.stat().st_mode & 0o077 == 0
    with pytest.raises(api.OphthaError, match="the files form 3"):
        harness.run_command("analyze", photographs, "--out", pdf_path)
    assert pdf_path.read_bytes() == content
    files = harness.run_json("analyze", photographs, "--out", tmp_path / "all")["report_files"]
    assert [file["exam"] for file in files if file["path"].endswith(".pdf")] == [1, 2, 3]
    assert {file["path"] for file in files} == set(map(str, (tmp_path / "all").iterdir()))


def test_failures_raise_the_api_exceptions(make_harness, photographs, tmp_path):
    home = make_harness().home.directory
    with pytest.raises(api.NoActiveModelError, match="ophtha quickstart") as error_info:
        api.analyze_files(photographs / "IMG_001.png", home)
    error = pickle.loads(pickle.dumps(error_info.value))
    assert [exam.state for exam in error.listing.exams] == ["waiting"]
    assert "IMG_001" not in f"{error} {error!r}"
    page = Image.fromarray(make_photograph())
    page.save(tmp_path / "pages.tif", save_all=True, append_images=[page])
    with pytest.raises(api.ModalityRequiredError):
        api.analyze_files([photographs / "IMG_004.png", tmp_path / "pages.tif"], home)
    (corrupt_path := tmp_path / os.fsdecode(b"\xff.jpg")).write_text("not an image")
    with pytest.raises(api.IncompleteAnalysisError) as error_info:
        api.analyze_files(corrupt_path, home)
    assert error_info.value.listing.to_dict()["skipped"][0]["path"] == corrupt_path
    for paths, options, message in (
        ([], {}, "paths is empty"),
        (tmp_path / "absent", {}, "does not exist"),
        (photographs, {"modality": "xray"}, "not one of fundus"),
        (photographs, {"output_path": corrupt_path}, "Nothing can be written"),
    ):
        with pytest.raises(api.OphthaError, match=message):
            api.analyze_files(paths, home, **options)
    with pytest.raises(api.OphthaError, match="not an Ophtha home"):
        api.list_exams(tmp_path)


def test_a_corrupt_database_raises_ophtha_error(make_harness, monkeypatch):
    home = make_harness().home
    home.database.engine.dispose()
    (home.directory / "ophtha.db").write_bytes(b"x" * 9000)
    monkeypatch.setenv("OPHTHA_HOME", str(home.directory))
    with pytest.raises(api.OphthaError, match="`ophtha restore` a backup"):
        api.list_exams()


def test_measurements_and_priors_are_typed_and_unknown_keys_are_retained(harness):
    harness.receive_images(Study("P1").build_photograph(make_photograph("advanced")))
    (exam,) = harness.run_until_idle()
    measurements = {"vcdr": {"value": 0.62, "low": 0.52, "high": 0.72}, "rim": {"clock_hour": 6}}
    priors = [{"date": "2025-01-07", "outcome": "none", "measurements": {}, "extra": None}]
    exam["results"][0] |= {"measurements": measurements, "priors": priors, "extra": [1]}
    (result,) = (typed_exam := api.Exam.model_validate(exam)).results
    assert (result.measurements.vcdr.high, result.priors[0].date.year, result.extra) == (0.72, 2025, [1])
    assert result.priors[0].outcome.is_healthy
    assert json.loads(json.dumps(typed_exam.to_dict(), default=str)) == exam


def test_importing_the_api_loads_no_heavy_library():
    libraries = {"torch", "cv2", "numpy", "pydicom", "sqlalchemy"}
    script = f"import sys, ophtha_daemon.api; assert not {libraries} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_documented_examples_run(harness, photographs, write_image, tmp_path, monkeypatch, capsys):
    harness.receive_images(Study("12345").build_photograph(make_photograph("advanced")))
    harness.run_until_idle()
    for number, frame in enumerate(cornea.draw_frames(1, 2, ())):
        write_image(f"frames/{number}.png", pixels=frame)
    (tmp_path / "home").symlink_to(harness.home.directory)
    monkeypatch.chdir(tmp_path)
    for example in list_examples(about_training=False):
        exec(example, {"__name__": "__main__"})
    output = capsys.readouterr().out
    for expected in ("IMG_001.png advanced", "IMG_004.png not_dicom", "reported ['R']", "2 files need"):
        assert expected in output


def test_degraded_photographs_are_recognised():
    photograph = degradations.Photograph(make_photograph(), 256)
    names = ("defocus 1.5 %", "motion across", "dark x0.3", "overexposed x2", "noise", "tiny", "dark lid")
    assert [
        name for name in names if not is_fundus_photograph(degradations.DEGRADATIONS[name](photograph))
    ] == []


def test_grey_and_everyday_images_are_not_recognised():
    grey_images = [cornea.draw_frames(1, 1, ())[0], retina.draw_volume(api.Outcome.NONE, 1)[0]]
    grey_images.append(make_photograph()[..., 1])
    images = [*grey_images, *(np.dstack([image] * 3) for image in grey_images)]
    images += [*degradations.load_stock_photographs(), degradations.draw_outer_eye(0)]
    assert [index for index, image in enumerate(images) if is_fundus_photograph(image)] == []


def test_real_photographs_and_no_other_modality_are_recognised(real_data):
    paths = real_images.list_pair_paths(real_data, "fundus")
    assert paths and all(is_fundus_photograph(real_images.read_image(path)) for path in paths)
    scans = map(real_images.read_image, real_images.list_pair_paths(real_data, "oct"))
    assert not any(map(is_fundus_photograph, [*scans, *real_images.read_localisers(real_data)]))
