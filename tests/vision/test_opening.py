import base64
import io
import struct
import subprocess
import sys
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps

from infer.model.vision import decoding
from infer.model.vision.data_urls import decode_inline, is_inline
from infer.model.vision.images import ImageError, ImageTooLarge, checked_header, open_image

NOISE = Image.fromarray(np.random.default_rng(1).integers(0, 256, (20, 31, 3), np.uint8))


def encoded(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def png(width, height, depth, colour_type, rows=b"", transparent=b""):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = chunk(b"IHDR" + struct.pack(">IIBB3x", width, height, depth, colour_type))
    header += chunk(b"tRNS" + transparent) if transparent else b""
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def jpeg_that_claims(width, height, **options):
    data = encoded(NOISE, "JPEG", **options)
    return data.replace(struct.pack(">BHH", 8, 20, 31), struct.pack(">BHH", 8, height, width), 1)


FILE = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 400
BASE64 = base64.b64encode(FILE).decode()
URLS = {
    "parameters": f"data:image/png;charset=utf-8;name=a%20b.png;base64,{BASE64}",
    "a comma in quotes": f'data:image/png;name="a,b.png";base64,{BASE64}',
    "upper case": f"DATA:IMAGE/PNG;BASE64,{BASE64}",
    "no media type": f"data:;base64,{BASE64}",
    "white space": f" data: image/png ; base64 , {base64.encodebytes(FILE).decode()}\t\r\n",
    "no padding": f"data:image/png;base64,{BASE64.rstrip('=')}",
    "escaped base64": f"data:image/png;base64,{quote(BASE64, safe='')}",
    "the alphabet for URLs": f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
    "escapes": f"data:image/png,{quote(FILE)}",
    "only escapes": "data:," + "".join(f"%{byte:02x}" for byte in FILE),
    "a fragment": f"data:image/png;base64,{BASE64}#top",
    "no header": BASE64,
}


@pytest.mark.parametrize("form", URLS)
def test_every_form_of_a_data_url_holds_the_same_file(form):
    assert is_inline(URLS[form]) and decode_inline(URLS[form]) == FILE


@pytest.mark.parametrize(
    ("url", "cause"), [("data:image/png;base64", "no comma"), ("data:;base64,a*b=", "base64"), ("data:,", "empty")]
)
def test_a_broken_data_url_is_explained(url, cause):
    with pytest.raises(ImageError, match=cause):
        open_image(url)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"no header here", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\0\x09\x01", b"II"])
def test_an_image_with_unreadable_exif_is_read_as_without_it(kind, exif):
    data, plain = encoded(NOISE, kind, exif=b"Exif\0\0" + exif), Image.open(io.BytesIO(encoded(NOISE, kind)))
    for source in (data, Image.open(io.BytesIO(data))):
        assert np.array_equal(open_image(source), plain)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_undone_as_pillow_undoes_it(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(NOISE, kind, exif=exif)
    assert np.array_equal(open_image(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_of_pillow_is_taken(mode):
    image = open_image(Image.new(mode, (3, 2)))
    assert (image.mode, image.size) == ("RGB", (3, 2))


@pytest.mark.parametrize(
    ("depth", "colour_type", "samples", "transparent", "grey"),
    [
        (2, 0, "60", "0001", 170),
        (4, 0, "12", "0001", 34),
        (8, 0, "0102", "0001", 2),
        (16, 0, "12344d4d", "1234", 77),
        (16, 2, "123456789abc" + "4d4d" * 3, "123456789abc", 77),
        (16, 4, "00000000" + "4d4dffff", "", 77),
        (16, 6, "0000" * 4 + "4d4d" * 3 + "ffff", "", 77),
    ],
)
def test_what_is_transparent_is_white_at_every_depth(depth, colour_type, samples, transparent, grey):
    data = png(2, 1, depth, colour_type, bytes.fromhex("00" + samples), bytes.fromhex(transparent))
    assert np.asarray(open_image(data)).tolist() == [[[255] * 3, [grey] * 3]]


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animation_is_its_first_frame(kind):
    first, second = Image.new("RGBA", (3, 1), "red"), Image.new("RGBA", (3, 1), "blue")
    first.putpixel((1, 0), (0, 0, 0, 0))
    data = encoded(first, kind, save_all=True, append_images=[second], lossless=True)
    assert np.asarray(open_image(data)).tolist() == [[[255, 0, 0], [255, 255, 255], [255, 0, 0]]]


def test_a_large_image_shrinks_to_the_means_of_its_pixels(monkeypatch):
    monkeypatch.setattr(decoding, "FULL_SIZE_PIXELS", 100)
    monkeypatch.setattr(decoding, "_STRIP_PIXELS", 200)
    means = np.asarray(NOISE)[:18, :30].reshape(6, 3, 10, 3, 3).mean((1, 3))
    shrunk = np.asarray(open_image(encoded(NOISE, "PNG"), wanted_pixels=60))
    assert shrunk.shape == (7, 11, 3) and np.abs(shrunk[:6, :10] - means).max() < 1


def test_a_photograph_of_200_million_pixels_is_decoded_to_what_the_model_wants():
    header = checked_header(jpeg_that_claims(16320, 12240), "it", 1 << 22)
    assert (header.image.size, header.memory) == ((4080, 3060), 4 * 4080 * 3060)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (png(20000, 20000, 1, 0), "268,435,456"),
        (png(9000, 9000, 8, 6), "takes 309.0 MiB"),
        (jpeg_that_claims(16320, 12240, progressive=True), "not progressive"),
    ],
    ids=["pixels", "memory", "progressive"],
)
def test_a_costly_image_is_refused_by_its_header(data, cause):
    with pytest.raises(ImageTooLarge, match=cause):
        checked_header(data, "it", 1 << 22, max_memory=256 << 20)


def test_a_jpeg_of_endless_scans_is_refused():
    data = encoded(NOISE, "JPEG", progressive=True)
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    with pytest.raises(ImageError, match="100 scans"):
        open_image(data[:-2] + last_scan * 100 + data[-2:])


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")
@pytest.mark.parametrize("mode", ["LA", "I;16"])
def test_decoding_takes_little_more_memory_than_the_header_foretells(tmp_path, mode):
    Image.new(mode, (5000, 5000)).save(tmp_path / "large.png", compress_level=1)
    program = """if True:
        import re, sys, infer.model.vision.decoding
        from infer.model.vision.images import open_image
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        before = peak()
        open_image(sys.argv[1], wanted_pixels=1 << 20)
        print(peak() - before)"""
    grown = int(subprocess.check_output([sys.executable, "-c", program, tmp_path / "large.png"]))
    assert grown < checked_header((tmp_path / "large.png").read_bytes(), "it", 1 << 20).memory + (32 << 20)
