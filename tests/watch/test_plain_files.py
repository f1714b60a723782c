"""A wrapped file is valid, has the pixels that `analyze` reads, and states its compression truthfully."""

import os
from io import BytesIO

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from pydicom import uid
from pydicom.encaps import get_frame

from ophtha_daemon.datasets.image_files import read_pages
from ophtha_daemon.datasets.modality_recognition import is_corneal_frame
from ophtha_daemon.dicom.header import read_header
from ophtha_daemon.dicom.image_inputs import ImageFile, build_images
from ophtha_daemon.dicom.pixels import decode_pixels
from ophtha_daemon.store.tables import InstanceState
from ophtha_daemon.watch import plain_files
from tests.reports.validators import assert_consistent, assert_valid_objects
from tests.support.exam_lifecycle import make_frames
from tests.support.harness import make_noise, make_photograph
from tests.watch.support import VISIT, encode_bitmap_video, write_video

RGB, GREY = make_noise(1, (40, 56, 3)), make_noise(2, (40, 56))
DEEP = np.random.default_rng(3).integers(0, 2**16, (40, 56, 3), dtype=np.uint16)
STACK = make_noise(4, (3, 40, 56))


def build_exif(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    return exif


def save_image(pixels, mode=None, **options):
    return lambda path: Image.fromarray(pixels).convert(mode).save(path, **options)


def save_tiff(pixels, **options):
    return lambda path: tifffile.imwrite(path, pixels, **options)


WRITERS = {
    "grey.bmp": save_image(GREY),
    "grey-as-rgb.BMP": save_image(GREY[::-1], "RGB"),
    "palette.png": save_image(RGB, "P"),
    "alpha.png": save_image(np.dstack([RGB, GREY])),
    "deep.png": lambda path: path.write_bytes(imagecodecs.png_encode(DEEP)),
    "deep-rotated.tif": save_tiff(DEEP[..., 0], extratags=[(274, "H", 1, 6)]),
    "deep-inverted.tif": save_tiff(DEEP[..., 1], photometric="miniswhite"),
    "twelve-bit.tif": save_tiff(DEEP[..., 2] >> 4),
    "pages.tiff": save_tiff(STACK, photometric="minisblack"),
    "lossy.tif": save_image(RGB[::-1], compression="jpeg"),
    "baseline.jpg": save_image(RGB),
    "baseline-444.jpg": save_image(RGB, subsampling=0),
    "baseline-grey.jpeg": save_image(GREY),
    "progressive.jpg": save_image(RGB, progressive=True, quality=60),
    "rotated.jpg": save_image(RGB, exif=build_exif(6)),
    "cmyk.jpg": save_image(RGB, "CMYK"),
    "untransformed.jpg": save_image(RGB[:, ::-1], keep_rgb=True),
}


def get_spool_paths(site):
    return [site.home.spool.get_path(image.file) for image in site.list_images()]


def test_every_format_is_wrapped_validly_without_further_loss(site):
    (directory := site.directory / VISIT).mkdir(parents=True)
    for name in sorted(WRITERS):
        WRITERS[name](directory / name)
    site.poll_directory()
    assert site.get_skip_reasons() == {}
    for name, path, dataset in zip(sorted(WRITERS), get_spool_paths(site), site.read_images(), strict=True):
        expected, actual = np.stack(read_pages(directory / name)), decode_pixels(read_header(path))
        is_encapsulated = dataset.file_meta.TransferSyntaxUID == uid.JPEGBaseline8Bit
        assert is_encapsulated == name.startswith("baseline"), name
        if is_encapsulated:
            assert get_frame(dataset.PixelData, 0).rstrip(b"\0") == (directory / name).read_bytes()
        expected = expected[..., 0] if name.startswith("grey-as") else expected
        assert actual.shape == expected.shape, name
        assert np.abs(actual.astype(int) - expected).max() <= is_encapsulated, name  # YCbCr rounding.
        assert (dataset.LossyImageCompression == "01") == (".jp" in name or name == "lossy.tif"), name
        assert (dataset.BitsStored == 16) == name.startswith(("deep", "twelve")), name
        if name == "deep.png":
            assert np.array_equal(dataset.pixel_array, DEEP)
    assert_valid_objects(get_spool_paths(site))
    assert_consistent(get_spool_paths(site))


@pytest.mark.parametrize("codec", [8, 24, "FFV1", "MJPG"])
def test_video_becomes_one_multiframe_object(site, codec):
    frames = make_frames(3)
    if isinstance(codec, int):
        site.write_file(f"{VISIT}/run.avi", encode_bitmap_video([*frames[:2], None, frames[2]], codec))
    else:
        write_video(site.directory / VISIT / "run.avi", frames, codec)
    site.poll_directory()
    (dataset,) = site.read_images()
    error = np.abs(dataset.pixel_array.reshape(*frames.shape, -1) - frames[..., None].astype(int)).mean()
    assert 0 < error < 8 if codec == "MJPG" else error == 0
    assert (dataset.LossyImageCompression, dataset.FrameTime) == ("01" if codec == "MJPG" else "00", 125)
    assert_valid_objects(get_spool_paths(site))


def test_damaged_and_oversized_files_count_against_their_exam(make_site):
    site = make_site(watch={"modality": "ivcm"}, limits={"frames": 5, "object_megabytes": 1})
    video, jpeg = encode_bitmap_video(make_noise(5, (4, 32, 32))), BytesIO()
    Image.fromarray(RGB).save(jpeg, "JPEG")
    files = {
        "truncated.avi": video[:-2000],
        "preallocated.avi": video[:-2000] + bytes(2000),
        "preallocated.jpg": jpeg.getvalue()[:-400] + bytes(400),
        "empty.png": b"",
        "long.avi": encode_bitmap_video(make_noise(6, (6, 32, 32))),
        "large.bmp": b"BM" + bytes(2**20),
    }
    for name, content in files.items():
        site.write_file(f"{VISIT}/{name}", content)
    site.poll_directory()
    assert site.get_skip_reasons().keys() == {f"{VISIT}/{name}" for name in files}
    unread = site.list_images(InstanceState.SKIPPED)
    assert sorted(row.unread_cause for row in unread) == ["over_limit"] * 2 + ["unreadable"] * 4
    assert {(row.patient_id, row.eye) for row in unread} == {("12345", "R")}


def test_real_retinal_images_in_the_confocal_format_are_not_recognised(real_data):
    assert is_corneal_frame(read_pages(real_data / "ivcm-nerves/frame1.jpg")[0])
    for path in sorted((real_data / "odir").rglob("*.jpg"))[::40]:
        for channel in Image.open(path).resize((384, 384)).split():
            assert not is_corneal_frame(np.asarray(channel))


def convert_or_crash(path, *arguments):
    if path.stat().st_size < 100:
        os._exit(1)
    return plain_files.convert_file(path, *arguments)


def test_decoder_crash_costs_only_that_file(site, monkeypatch):
    monkeypatch.setattr(plain_files, "convert_file", convert_or_crash)
    site.write_file(f"{VISIT}/frame0.bmp", b"BM crash")
    site.write_frames()
    site.poll_directory()
    assert (len(site.list_images()), list(site.get_skip_reasons())) == (3, [f"{VISIT}/frame0.bmp"])


def test_modality_is_recognised_only_if_unambiguous(make_site):
    site, frame = make_site(), make_frames(3)[0]
    caption = np.vstack([make_frames(3)[1], np.zeros((100, 384), np.uint8)])
    caption[420:430, 20:200:3] = 255
    site.write_file(f"{VISIT}/frame1.png", np.full_like(frame, 2))  # Blank, before any sibling is known.
    site.write_file(f"{VISIT}/frame2.png", frame)
    site.write_file(f"{VISIT}/frame3.png", np.dstack([caption] * 3))
    site.write_file(f"{VISIT}/frame4.png", np.full_like(frame, 3))
    site.write_file(f"{VISIT}/photo.jpg", make_photograph())
    site.write_file(f"{VISIT}/slit-lamp.png", RGB)
    infrared = np.asarray(Image.fromarray(make_photograph()[..., 0]).resize((384, 384)))
    site.write_file(f"{VISIT}/disc/infrared.png", infrared)
    site.poll_directory()
    assert [image.modality for image in site.list_images()] == [*["ivcm"] * 4, "fundus"]
    assert [image.BurnedInAnnotation for image in site.read_images()] == ["NO", "NO", "YES", "NO", "NO"]
    (group,) = site.list_held()
    assert [file["path"].rpartition("/")[2] for file in group["files"]] == ["infrared.png", "slit-lamp.png"]
    assert_valid_objects(get_spool_paths(site))


@pytest.mark.parametrize(
    "template",
    ["{}.png", "Cornea(2){}.png", "img_{}_OD_1.png", "img{}_45um.png", "2026-01-05_10-15-30_{}.png"],
)
def test_frames_are_ordered_numerically_whatever_their_arrival(site, template):
    for number in (10, 100, 2, 9):
        site.write_file(f"{VISIT}/{template.format(number)}", np.full((8, 8), number, np.uint8))
        site.poll_directory()
    sources = build_images(
        [ImageFile(read_header(path), site.list_images()[0].modality) for path in get_spool_paths(site)]
    )
    assert [source.image.load()[0, 0] for source in sources] == [2, 9, 10, 100]
    assert len({source.image.run for source in sources}) == 1
