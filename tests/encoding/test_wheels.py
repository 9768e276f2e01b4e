"""`encode` stores a wheel as its members, and every reader still sees one file."""

import hashlib
import io
import random
import zipfile

import pytest

import multidiff
from multidiff.runtime.errors import Malformed
from multidiff.runtime.wheels import rebuilding
from multidiff.runtime.wheels.layout import parse_layout
from tests.builders import ROOT, read_tree, write_tree
from tests.sdist.releases import CODE_FILES, describe_members

NAME = "demo-1.0-py3-none-any.whl"
TEXT = " ".join(map(str, random.Random(0).choices(range(999), k=30_000))).encode()


class UnseekableStream(io.BytesIO):
    def seek(self, *arguments):
        raise OSError("the stream is not seekable")


def build_wheel(files, stream_type=io.BytesIO, method=zipfile.ZIP_DEFLATED, level=None, zip64=False, comment=b""):
    with zipfile.ZipFile(stream := stream_type(), "w", method, compresslevel=level) as wheel:
        wheel.comment = comment
        wheel.writestr(zipfile.ZipInfo("demo/"), b"")
        for name, data in files.items():
            with wheel.open(name, "w", force_zip64=zip64) as member:
                member.write(data)
    return stream.getvalue()


def encode_wheel(data, directory, **options):
    return multidiff.encode(write_tree(directory, {NAME: data}) / NAME, directory / "wheel.mdiff", **options)


@pytest.mark.parametrize(
    "options",
    [{"level": 1}, {"level": 9}, {"method": zipfile.ZIP_STORED}, {"zip64": True}, {"stream_type": UnseekableStream}],
    ids=str,
)
def test_wheels_of_zipfile_are_opened_and_restored_exactly(tmp_path, options):
    data = build_wheel({"demo/z é.txt": TEXT, "demo/empty": b"", "demo/a.txt": TEXT[:9]}, **options)
    summary = encode_wheel(data, tmp_path, effort="fast")
    assert (summary.file_count, summary.input_size, summary.closed_archives) == (1, len(data), ())
    with multidiff.open(summary.path) as archive:
        assert archive.read(NAME) == data


def test_a_wheel_is_one_file_for_every_reader(tmp_path, private_cache):
    files = {NAME: build_wheel(CODE_FILES), "kernels.cubin": CODE_FILES["demo/kernels.cubin"]}
    root = write_tree(tmp_path / "in", files)
    (root / NAME).chmod(0o700)
    encoded = multidiff.encode(root, tmp_path / "all.mdiff", repack=True).path
    for path in (encoded, multidiff.merge(encoded, tmp_path / "merged.mdiff").path):
        with multidiff.open(path) as archive:
            archive.verify()
            assert [(member.name, member.size, member.exact) for member in archive.members] == [
                (f"in/{name}", len(data), True) for name, data in files.items()
            ]
            assert archive.targets == ("sm_100",)
            assert archive.read("kernels.cubin") == files["kernels.cubin"]
            assert archive.path(NAME).read_bytes() == files[NAME]
            archive.extract(tmp_path / path.stem, "sm_100")
        assert read_tree(tmp_path / path.stem / "in") == files
        assert (tmp_path / path.stem / "in" / NAME).stat().st_mode == (root / NAME).stat().st_mode


def test_a_label_selects_a_wheel(tmp_path):
    wheels = {label: build_wheel({"demo/a.txt": label.encode()}) for label in ("cu12", "cu13")}
    inputs = {label: write_tree(tmp_path / label, {NAME: data}) / NAME for label, data in wheels.items()}
    with multidiff.open(multidiff.encode(inputs, tmp_path / "all.mdiff").path) as archive:
        assert {label: archive.read(arch=label) for label in archive.targets} == wheels


@pytest.mark.parametrize("open_base", [True, False])
def test_an_update_stores_only_what_changed(tmp_path, open_base):
    base = encode_wheel(old := build_wheel({"demo/a.txt": TEXT}), tmp_path / "old", open_wheels=open_base)
    new = build_wheel({"demo/b.txt": TEXT[:99] + b"changed" + TEXT[99:]}) if open_base else old
    update = encode_wheel(new, tmp_path / "new", base=base.path)
    assert update.archive_size < len(new) / 20
    with multidiff.open(update.path) as archive:
        assert [member.size for member in archive.members] == [len(new)]
    with multidiff.open(update.path, base=base.path) as archive:
        assert archive.read() == new


def test_a_wheel_that_cannot_be_reproduced_is_opened_only_with_repack(tmp_path, monkeypatch):
    with_comment = build_wheel({"demo/a.txt": TEXT}, comment=b"comment")
    compress = zipfile.zlib.compressobj
    with monkeypatch.context() as patch:
        patch.setattr(zipfile.zlib, "compressobj", lambda *arguments: compress(*arguments, 1))
        other_compressor = build_wheel({"demo/a.txt": TEXT})
    for index, data in enumerate([with_comment, other_compressor]):
        for repack in (False, True):
            summary = encode_wheel(data, tmp_path / f"{index}-{repack}", repack=repack, effort="fast")
            with multidiff.open(summary.path) as archive:
                assert summary.closed_archives == (() if repack else (NAME,))
                assert (archive.read() == data) == archive.members[0].exact == (not repack)
                assert describe_members(io.BytesIO(archive.read())) == describe_members(io.BytesIO(data))


@pytest.mark.parametrize(
    "data",
    [
        build_wheel({"../outside": b"a"}),
        build_wheel({"demo/a": b"a", "demo/a/b": b"b"}),
        build_wheel({"demo/.multidiff-wheel": b"a"}),
        build_wheel({"demo/a": TEXT[:999]}, method=zipfile.ZIP_LZMA),
        build_wheel({"demo/a": TEXT[:999]})[:-30],
        build_wheel({"demo/a": b"text"}, method=zipfile.ZIP_STORED).replace(b"text", b"test"),
    ],
    ids=["unsafe", "conflict", "reserved", "lzma", "truncated", "crc"],
)
def test_other_wheels_are_stored_unopened(tmp_path, data):
    summary = encode_wheel(data, tmp_path, repack=True)
    with multidiff.open(summary.path) as archive:
        assert summary.closed_archives == (NAME,) and archive.read() == data


def test_an_input_cannot_have_a_reserved_name(tmp_path):
    with pytest.raises(multidiff.InputError, match="its name is reserved"):
        multidiff.encode(write_tree(tmp_path / "in", {"a.whl/.multidiff-wheel": b""}), tmp_path / "all.mdiff")


def test_a_wrong_rebuild_is_not_written(tmp_path, monkeypatch):
    path = encode_wheel(build_wheel({"demo/a.txt": TEXT[:999]}), tmp_path).path
    monkeypatch.setattr(rebuilding, "iter_deflate_chunks", lambda *_: [b"wrong"])
    with multidiff.open(path) as archive, pytest.raises(multidiff.DamagedArchiveError, match="SHA-256") as error:
        archive.extract(tmp_path / "out")
    assert error.value.members == (NAME,) and read_tree(tmp_path / "out") == {}


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b'{"rank_deltas": [1]}', b'{"rank_deltas": ["a", 1]}'])
def test_an_invalid_layout_is_damage(data):
    with pytest.raises(Malformed):
        parse_layout(data, {"a": 1})


def test_the_wheels_of_a_released_archive_are_restored_exactly():
    """The archive holds wheels from `build_wheel`. Each is named after the start of its SHA-256."""
    with multidiff.open(ROOT / "tests/golden/wheels/wheels.mdiff") as archive:
        names = [member.name for member in archive.members]
        assert len(names) == 5
        assert [f"{hashlib.sha256(archive.read(name)).hexdigest()[:16]}.whl" for name in names] == names
