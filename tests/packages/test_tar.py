"""Tar files keep everything but the rewritten contents, and bad ones are refused."""

import gzip
import io
import os
import tarfile

import pytest
import zstandard

import multidiff
from multidiff.packages import expansion, tar_headers
from multidiff.packages.formats import open_package
from multidiff.packages.interface import OpenContext
from multidiff.packages.tar_archive import TarArchive, TarEdits
from tests.builders import read_cubin, read_tree, write_tree
from tests.hosts import FATBIN
from tests.packages.archives import (
    COMPRESSORS,
    build_tar,
    create_link,
    create_member,
    create_members,
    read_tar,
    read_tar_files,
    write_tar,
)
from tests.packages.samples import (
    ADDED_PATH,
    NEW_CONTENTS,
    TWO_FATBINS,
    list_targets,
    replace_and_add_file,
    run_rewrite,
    thin_to_sm80,
)
from tests.wheels import WHEEL_NAME, add_wheel_metadata, assert_record_is_valid, make_wheel, read_wheel

LONG_NAME = "./demo/" + "\u00e9" * 80 + ".so"
XATTRS = {"SCHILY.xattr.security.capability": "\x01\udcff", "mtime": "1600000000.123456789"}
SITE = "env/lib/python3.11/site-packages/"


def create_varied_members():
    return [
        create_member("./", type=tarfile.DIRTYPE),
        create_member("./demo", type=tarfile.DIRTYPE, mode=0o2750),
        create_member(LONG_NAME, FATBIN, mode=0o4711, pax_headers=XATTRS, uid=1 << 22),
        create_link("./demo/hard.so", LONG_NAME, tarfile.LNKTYPE),
        create_link("./demo/soft.so", "hard.so"),
        create_member("./demo/fifo", type=tarfile.FIFOTYPE),
        create_member("./demo/null", type=tarfile.CHRTYPE, devmajor=1, devminor=3),
        create_member("./a.txt", b"text", mode=0o400),
    ]


def describe_headers(data):
    return [info.get_info() | {"size": 0, "chksum": 0, "pax": info.pax_headers} for info, _ in read_tar(data)]


@pytest.fixture(scope="module")
def thinned(tmp_path_factory):
    directory = write_tree(tmp_path_factory.mktemp("thinned"), {"in": FATBIN})
    return thin_to_sm80(directory / "in", directory / "out").path.read_bytes()


@pytest.mark.parametrize("tar_format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_only_the_contents_of_libraries_change(thinned, tmp_path, suffix, tar_format):
    options = {"format": tar_format, "pax_headers": {"comment": "commit"} if tar_format == tarfile.PAX_FORMAT else {}}
    source = write_tar(tmp_path / f"in{suffix}", create_varied_members(), **options)
    result = thin_to_sm80(source, tmp_path / "no suffix")
    before, after = source.read_bytes(), result.path.read_bytes()
    assert after[:2] == before[:2] and result.size == len(after) < len(before)
    assert describe_headers(after) == describe_headers(before)
    assert read_tar_files(after) == {LONG_NAME: thinned, "./a.txt": b"text"}
    assert [outcome.name for outcome in result.libraries] == ["demo/hard.so", LONG_NAME[2:]]
    multidiff.verify(result.path, against=source, arch="8.0")
    assert list_targets(result.path) == ["sm_80"]


def test_an_environment_keeps_its_record_and_unpacks_to_the_same_bytes(store_libraries, tool, tmp_path):
    write_tree(tmp_path / "tree" / SITE, add_wheel_metadata(store_libraries))
    (tmp_path / "tree/env/lib64").symlink_to("lib")
    for directory, _, _ in os.walk(tmp_path / "tree"):
        os.utime(directory, (1000, 1000))
    tool("tar", "-czf", source := tmp_path / "env.tgz", "--owner=77", "-C", tmp_path / "tree", ".")
    packed = multidiff.pack(source, tmp_path / "packed.tgz", effort="fast")
    [store] = packed.added
    assert {info.uid for info, _ in read_tar(packed.path.read_bytes())} == {77}
    (tmp_path / "out").mkdir()
    tool("tar", "-xf", packed.path, "-C", tmp_path / "out")
    assert (tmp_path / "out" / store).is_file()
    assert_record_is_valid(read_tree(tmp_path / "out" / SITE))
    assert {path.stat().st_mtime for path in (tmp_path / "out" / SITE).glob("demo/[ab]")} == {1000}
    assert len(multidiff.verify(packed.path, against=source).libraries) == len(store_libraries)
    unpacked = multidiff.unpack(packed.path, tmp_path / "unpacked.tgz")
    assert unpacked.removed == (store,)
    assert gzip.decompress(unpacked.path.read_bytes()) == gzip.decompress(source.read_bytes())


def test_verify_checks_the_record_in_a_tar_file(tmp_path):
    files = add_wheel_metadata({"demo/a.txt": b"old", "demo/cached.txt": b"cached"})
    del files["demo/cached.txt"]
    link = create_link(f"{SITE}demo/cached.txt", "/cache/cached.txt")
    multidiff.verify(write_tar(tmp_path / "valid.tar", [*create_members(files, SITE), link]))
    stale = write_tar(tmp_path / "stale.tar", [*create_members(files | {"demo/a.txt": b"new"}, SITE), link])
    with pytest.raises(multidiff.VerificationError, match=r"demo/a\.txt: sha256 differs"):
        multidiff.verify(stale)


def test_a_record_that_names_files_through_a_directory_link_is_updated(tmp_path):
    files = add_wheel_metadata(TWO_FATBINS)
    members = [create_member(f"{'real' if name in TWO_FATBINS else 'site'}/{name}", files[name]) for name in files]
    source = write_tar(tmp_path / "in.tar", [*members, create_link("site/demo", "../real/demo")])
    [result] = run_rewrite(replace_and_add_file, source, output=tmp_path / "out.tar")
    files = {name.partition("/")[2]: data for name, data in read_tar_files(result.path.read_bytes()).items()}
    assert files["demo/a.so"] == NEW_CONTENTS and ADDED_PATH in files
    assert_record_is_valid(files)


@pytest.mark.skipif(os.name == "nt", reason="it needs GNU tar")
@pytest.mark.parametrize("sparse_option", ["--format=gnu", "--sparse-version=0.1", "--sparse-version=1.0"])
def test_sparse_members_are_read_and_kept(tool, tmp_path, sparse_option):
    write_tree(tmp_path / "tree", {"a.so": FATBIN, "sparse": b"start"})
    with (tmp_path / "tree/sparse").open("r+b") as stream:
        stream.seek(1 << 20)
        stream.write(b"middle")
        stream.truncate(3 << 20)
    options = ["--sparse", "--format=posix"][: 1 if sparse_option == "--format=gnu" else 2]
    tool("tar", "-cf", source := tmp_path / "in.tar", *options, sparse_option, "-C", tmp_path / "tree", ".")
    output = thin_to_sm80(source, tmp_path / "out.tar").path
    assert output.stat().st_size < source.stat().st_size < 1 << 20
    multidiff.verify(output, against=tmp_path / "tree", arch="8.0")


def test_a_size_in_an_extended_header_is_updated(thinned, tmp_path):
    member = create_member("a.so", FATBIN, pax_headers={"size": str(len(FATBIN)), **XATTRS})
    source = write_tar(tmp_path / "in.tar", [member, create_member("b", b"b")])
    [(info, data), (_, other_data)] = read_tar(thin_to_sm80(source, tmp_path / "out.tar").path.read_bytes())
    assert (data, other_data) == (thinned, b"b") and info.pax_headers.items() >= XATTRS.items()


def test_a_removed_code_object_loses_its_links_and_its_rows(tmp_path):
    cubins = {f"demo/k{sm}.cubin": read_cubin(sm) for sm in (80, 90)}
    links = [create_link("hard", "demo/k90.cubin", tarfile.LNKTYPE), create_link("soft", "hard")]
    source = write_tar(tmp_path / "in.tar.gz", [*create_members(add_wheel_metadata(cubins)), *links])
    output = thin_to_sm80(source, tmp_path / "out.tar.gz", remove_files=True).path.read_bytes()
    expected = add_wheel_metadata({"demo/k80.cubin": cubins["demo/k80.cubin"]})
    assert read_tar_files(output) == expected and len(read_tar(output)) == len(expected)


def test_a_hard_link_takes_the_data_of_its_removed_target():
    links = [create_link(name, "a", tarfile.LNKTYPE) for name in "bc"]
    data = build_tar([create_member("a", b"data"), *links])
    with TarArchive(io.BytesIO(data), OpenContext(), len(data)) as archive:
        members = read_tar(b"".join(archive.generate_chunks(TarEdits(removed={archive.members[0]}))))
    assert [(info.name, info.linkname, data) for info, data in members] == [("b", "", b"data"), ("c", "b", b"")]


def test_wheels_are_opened_in_an_archive_and_other_archives_are_not(thinned, tmp_path):
    files = {WHEEL_NAME: make_wheel(io.BytesIO(), TWO_FATBINS).getvalue(), "damaged.whl": b"PK"}
    files["inner.tar"] = build_tar(create_members(TWO_FATBINS))
    source = write_tar(tmp_path / "in.tar", create_members(files))
    result = thin_to_sm80(source, tmp_path / "out.tar")
    output = read_tar_files(result.path.read_bytes())
    wheel_files = read_wheel(io.BytesIO(output[WHEEL_NAME]))
    assert_record_is_valid(wheel_files)
    assert wheel_files["demo/a.so"] == thinned and output == files | {WHEEL_NAME: output[WHEEL_NAME]}
    assert result.unopened == ("inner.tar",) and "not a valid wheel" in result.libraries[0].reason
    assert list_targets(result.path) == ["sm_80"]
    multidiff.verify(result.path, against=source, arch="8.0")
    with pytest.raises(multidiff.VerificationError, match=rf"out\.tar: {WHEEL_NAME}/demo/a\.so: it lacks"):
        multidiff.verify(result.path, against=source)


def test_a_directory_opens_archives_by_their_names(thinned, tmp_path):
    data = gzip.compress(build_tar(create_members(TWO_FATBINS)))
    unchanged = {"damaged.tgz": data[:-9], "model.bin": data, f"{'0' * 64}.tar.gz": data}
    source = write_tree(tmp_path / "in", {"a.tgz": data, **unchanged})
    result = thin_to_sm80(source, tmp_path / "out")
    files = read_tree(result.path)
    assert read_tar_files(files.pop("a.tgz"))["demo/a.so"] == thinned and files == unchanged
    assert result.libraries[-1].reason == "it is not a valid tar file: it is truncated"
    multidiff.verify(result.path, against=source, arch="8.0")
    assert multidiff.inspect(result.path).closed_archives == ("out/damaged.tgz",)


def test_hostile_names_and_links_write_nothing_outside_the_output(thinned, tmp_path):
    outside = write_tree(tmp_path / "outside", {"victim": b"victim"})
    names = [
        "../outside/a.so",
        "../../outside/victim",
        f"{outside}/victim",
        "link/victim",
        "C:\\a.so",
        "twice",
        "twice",
    ]
    links = [create_link("link", str(outside)), create_link("loop", "loop"), create_link("twice", f"{outside}/victim")]
    links.append(create_link("hard", f"{outside}/absent", tarfile.LNKTYPE))
    (tmp_path / "work").mkdir()
    source = write_tar(tmp_path / "work/in.tar", [*links, *(create_member(name, FATBIN) for name in names)])
    output = thin_to_sm80(source, tmp_path / "work/out.tar").path
    multidiff.inspect(output)
    multidiff.verify(output, against=source, arch="8.0")
    assert describe_headers(output.read_bytes()) == describe_headers(source.read_bytes())
    assert [data for _, data in read_tar(output.read_bytes())[len(links) :]] == [thinned] * len(names)
    assert set(read_tree(tmp_path)) == {"outside/victim", "work/in.tar", "work/out.tar"}
    assert (outside / "victim").read_bytes() == b"victim"


def test_no_member_is_added_below_a_link(tmp_path):
    source = write_tar(tmp_path / "in.tar", [create_link("demo/added", "/etc"), *create_members(TWO_FATBINS)])
    with pytest.raises(multidiff.InputError, match="demo/added is not a directory"):
        run_rewrite(replace_and_add_file, source, output=tmp_path / "out.tar")
    assert not (tmp_path / "out.tar").exists()


def assert_refused(path, data, cause):
    path.write_bytes(data)
    for operation in (multidiff.inspect, multidiff.verify, lambda path: thin_to_sm80(path, in_place=True)):
        with pytest.raises(multidiff.MultidiffError, match=f"{path.name}: is not a valid tar file: .*{cause}"):
            operation(path)
    assert read_tree(path.parent) == {path.name: data}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_truncated_file_is_refused(tmp_path, suffix):
    data = COMPRESSORS[suffix](tar := build_tar(create_members(TWO_FATBINS)))
    second_offset = read_tar(tar)[1][0].offset
    sizes = [second_offset, second_offset + 100] if suffix == ".tar" else [len(data) - 1]
    for size in (len(data) // 3, *sizes):
        assert_refused(tmp_path / f"a{suffix}", data[:size], "truncated")
    assert_refused(tmp_path / f"a{suffix}", b"", "empty")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_damaged_file_is_refused(tmp_path, suffix):
    data = bytearray(COMPRESSORS[suffix](tar := build_tar(create_members(TWO_FATBINS))))
    data[read_tar(tar)[1][0].offset if suffix == ".tar" else len(data) // 2] ^= 1
    assert_refused(tmp_path / f"a{suffix}", bytes(data), "")


def test_concatenated_streams_are_read_but_concatenated_tar_files_are_refused(tmp_path):
    tar = build_tar(create_members(TWO_FATBINS))
    assert_refused(tmp_path / "a.tar", tar + tar, "data follows the end-of-archive marker")
    for suffix, compress in COMPRESSORS.items():
        (path := tmp_path / f"a{suffix}").write_bytes(compress(tar[:700]) + compress(tar[700:]))
        with open_package(path) as package:
            assert [file.relative_path for file in package.files] == list(TWO_FATBINS)


def format_bare_header(size, member_type=tarfile.REGTYPE):
    return create_member("name", size=size, type=member_type)[0].tobuf(tarfile.GNU_FORMAT)


def format_extended_header(records):
    return format_bare_header(len(records), tarfile.XHDTYPE) + records + bytes(-len(records) % 512)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (format_bare_header(1 << 40), "decompressed size of at least 10995.* exceeds the limit"),
        (format_bare_header(1 << 30, tarfile.XHDTYPE), "the limit is 1048576 bytes"),
        (format_bare_header(1 << 30, tarfile.GNUTYPE_LONGNAME), "the limit is 1048576 bytes"),
        (format_bare_header(0) + format_bare_header(-1024), "invalid size"),
        (format_extended_header(b"2 " * 100_000 + b"="), "extended header at offset 512 is damaged"),
        (format_extended_header(b"1" * 200_000), "extended header at offset 512 is damaged"),
        (format_extended_header(b"") * 2000, "recursion"),
        (format_bare_header(0) + bytes(17 << 20), "final padding exceeds the limit"),
    ],
    ids=["size", "pax", "name", "negative", "overlap", "digits", "chain", "padding"],
)
def test_a_bomb_is_refused_from_its_headers(tmp_path, start, cause):
    assert_refused(tmp_path / "a.tar.zst", zstandard.compress(start + bytes(2048)), cause)


def test_the_member_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(tar_headers, "MEMBER_COUNT_SLACK", 100)
    data = zstandard.compress(format_bare_header(0) * 200 + bytes(1024))
    assert_refused(tmp_path / "a.tar.zst", data, "member count exceeds the limit")


def test_nested_wheels_and_hard_links_count_towards_one_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "EXPANSION_SLACK", 3 << 20)
    monkeypatch.setattr(expansion, "MAX_EXPANSION", 0)
    wheel = make_wheel(io.BytesIO(), {"zeros": bytes(1 << 20)}).getvalue()
    links = [create_link(f"link{index}", "a", tarfile.LNKTYPE) for index in range(4)]
    for members in (
        create_members({f"{name}.whl": wheel for name in "abcd"}),
        [create_member("a", bytes(1 << 20)), *links],
    ):
        assert_refused(tmp_path / "a.tar.gz", gzip.compress(build_tar(members)), "exceeds the limit of 3145728")
