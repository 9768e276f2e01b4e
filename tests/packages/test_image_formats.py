"""Layouts and Docker archives: their digests, tags, indexes and attestations, and damaged ones."""

import gzip
import json
import tarfile

import pytest
import zstandard

import multidiff
from multidiff.packages.image import file_system
from tests.builders import ROOT, build_fatbin, build_fatbin_entry, read_cubin, read_tree, write_tree
from tests.container_images import (
    CONFIG_TYPE,
    LAYER_TYPE,
    TAG_ANNOTATION,
    HardLink,
    LayoutBuilder,
    Symlink,
    assert_layout_is_valid,
    build_layer,
    compute_digest,
    convert_and_unpack,
    copy_image,
    get_blob_path,
    read_document,
    read_layer_digests,
    read_outer_files,
    write_image,
)
from tests.hosts import FATBIN

LAYERS = [{"etc/text": b"base"}, {"lib/k": FATBIN}]
THIN_FILES = {"etc/text": b"base", "lib/k": build_fatbin(build_fatbin_entry(90, read_cubin(90)))}


def thin_image(path, output=None):
    return multidiff.thin(path, output, arch="9.0", in_place=not output)


def write_archive(path, entries):
    path.write_bytes(build_layer(entries))
    return path


@pytest.mark.parametrize("compression", ["", "+gzip", "+zstd"])
def test_a_layer_keeps_its_compression(tool, tmp_path, compression):
    image = write_image(tmp_path / "image", LAYERS, compression=compression)
    old_digests = read_layer_digests(image)
    thin_image(image)
    assert_layout_is_valid(image)
    base, top = read_layer_digests(image)
    magic = {"": b"lib/k", "+gzip": b"\x1f\x8b", "+zstd": b"\x28\xb5\x2f\xfd"}[compression]
    assert base == old_digests[0] and read_tree(image)[get_blob_path({"digest": top})].startswith(magic)
    assert read_tree(convert_and_unpack(tool, f"oci:{image}:latest", tmp_path)) == THIN_FILES


@pytest.mark.parametrize("transport", ["oci-archive", "docker-archive"])
def test_every_command_takes_the_archives_of_skopeo(tool, cli, tmp_path, transport):
    image = write_image(tmp_path / "image", LAYERS)
    copy_image(tool, f"oci:{image}:latest", f"{transport}:{tmp_path}/image.tar:example.com/app:1")
    assert "lib/k: thinned" in cli("thin", "image.tar", "--arch", "9.0", "-o", "small.tar").stderr
    small = tmp_path / "small.tar"
    assert read_tree(convert_and_unpack(tool, f"{transport}:{small}:example.com/app:1", tmp_path)) == THIN_FILES
    assert small.stat().st_size < (tmp_path / "image.tar").stat().st_size
    # This also follows the legacy links to the layers.
    assert not any(FATBIN in data for data in read_outer_files(small).values())
    assert [usage.target for usage in multidiff.inspect(small).targets] == ["sm_90"]
    multidiff.verify(small, against=tmp_path / "image.tar", arch="9.0")
    with pytest.raises(multidiff.VerificationError, match=r"lib/k: it lacks the original's code for .*sm_80"):
        multidiff.verify(small, against=tmp_path / "image.tar")


def test_a_strongly_compressed_layer_does_not_grow(tmp_path):
    builder = LayoutBuilder()
    data = build_layer(
        {
            "text": b"".join(path.read_bytes() for path in sorted(ROOT.glob("docs/*.md"))),
            "k": build_fatbin(build_fatbin_entry(80, b"code" * 200), build_fatbin_entry(90, read_cubin(90))),
        }
    )
    layer = builder.add_blob(f"{LAYER_TYPE}+zstd", zstandard.compress(data, 12))
    manifest = builder.add_manifest(builder.add_blob(CONFIG_TYPE, build_config([data])), [layer])
    result = thin_image(builder.write_layout(tmp_path / "image", {"latest": manifest}))
    assert not result.libraries[0].reason and result.size < result.original_size


def test_inspect_reads_a_layout_directory(tmp_path):
    inspection = multidiff.inspect(write_image(tmp_path / "image", LAYERS))
    assert [usage.target for usage in inspection.targets] == ["sm_80", "sm_90", "sm_120"]
    assert [file.name for file in inspection.largest] == ["image/lib/k", "image/etc/text"]


def test_an_image_with_nothing_to_drop_is_unchanged(tmp_path):
    image = write_image(tmp_path / "image", [THIN_FILES])
    assert read_tree(thin_image(image, tmp_path / "thin").path) == read_tree(image)


def build_config(layers):
    rootfs = {"type": "layers", "diff_ids": list(map(compute_digest, layers))}
    return json.dumps({"architecture": "amd64", "os": "linux", "rootfs": rootfs}).encode()


@pytest.mark.parametrize("name", ["image.tar", "image.tar.gz"])
def test_a_legacy_docker_archive(tool, tmp_path, name):
    """Before Docker 25, each layer had a directory, and a repeated layer was a symbolic link."""
    base, top = map(build_layer, LAYERS)
    configs = [build_config([base, top]), build_config([base, top, top])]
    config_paths = [f"{compute_digest(config)[7:]}.json" for config in configs]
    layer_paths = [f"{digit * 64}/layer.tar" for digit in "123"]
    manifest = [
        {"Config": config_paths[0], "RepoTags": ["app:1"], "Layers": layer_paths[:2]},
        {"Config": config_paths[1], "RepoTags": ["app:2"], "Layers": layer_paths, "Parent": compute_digest(configs[0])},
    ]
    repositories = {"app": {"1": "2" * 64, "2": "3" * 64}}
    entries = dict(
        zip([*layer_paths, *config_paths], [base, top, Symlink(f"../{layer_paths[1]}"), *configs], strict=True)
    )
    entries |= {"manifest.json": json.dumps(manifest).encode(), "repositories": json.dumps(repositories).encode()}
    archive = (
        write_tree(tmp_path, {name: (gzip.compress if name.endswith(".gz") else bytes)(build_layer(entries))}) / name
    )
    files = read_outer_files(thin_image(archive).path)
    parent, child = json.loads(files["manifest.json"])
    assert child["Parent"] == compute_digest(files[parent["Config"]]) == f"sha256:{parent['Config'][:64]}"
    assert child["Layers"] == [layer_paths[0], parent["Layers"][1], parent["Layers"][1]]
    assert files[layer_paths[1]] == files[layer_paths[2]] == files[parent["Layers"][1]]
    assert json.loads(files["repositories"]) == repositories and files.keys().isdisjoint(config_paths)
    if name.endswith(".gz"):
        # skopeo 1.9 fails on small gzipped archives, including its own.
        archive.write_bytes(gzip.decompress(archive.read_bytes()))
    for tag in "12":
        assert read_tree(convert_and_unpack(tool, f"docker-archive:{archive}:app:{tag}", tmp_path)) == THIN_FILES


def test_a_docker_archive_that_is_also_a_layout(tool, tmp_path):
    """Docker 25 and later write both, over the same blobs."""
    files = read_tree(write_image(tmp_path / "image", LAYERS, compression=""))

    def describe_for_docker(files):
        manifest = read_document(files, json.loads(files["index.json"])["manifests"][0])
        entry = {"Config": get_blob_path(manifest["config"]), "RepoTags": ["localhost:5000/app:1"]}
        entry["Layers"] = list(map(get_blob_path, manifest["layers"]))
        entry["LayerSources"] = {layer["digest"]: layer for layer in manifest["layers"]}
        top_id = manifest["layers"][-1]["digest"].removeprefix("sha256:")
        return {"manifest.json": [entry], "repositories": {"localhost:5000/app": {"1": top_id}}}

    files |= {name: json.dumps(document).encode() for name, document in describe_for_docker(files).items()}
    small = thin_image(write_archive(tmp_path / "image.tar", files)).path
    assert_layout_is_valid(small)
    files = read_outer_files(small)
    assert {name: json.loads(files[name]) for name in ("manifest.json", "repositories")} == describe_for_docker(files)
    for reference in (f"docker-archive:{small}", f"oci-archive:{small}:latest"):
        assert read_tree(convert_and_unpack(tool, reference, tmp_path)) == THIN_FILES


def add_artifact(builder, text, **fields):
    statement = builder.add_blob("application/vnd.in-toto+json", {"predicate": text})
    return builder.add_manifest(builder.add_blob(CONFIG_TYPE, {"os": "unknown", "text": text}), [statement], **fields)


def test_only_the_attestations_of_changed_manifests_are_dropped(tool, tmp_path):
    builder = LayoutBuilder()
    changed, unchanged = builder.add_image(LAYERS), builder.add_image(LAYERS[:1], architecture="arm64")
    stale_attestation, valid_attestation = (
        add_artifact(builder, image["digest"]) | {"annotations": {"vnd.docker.reference.digest": image["digest"]}}
        for image in (changed, unchanged)
    )
    index = builder.add_index([changed, unchanged, stale_attestation, valid_attestation])
    stale = {
        f"{index['digest'].replace(':', '-')}.sig": add_artifact(builder, "the index's signature"),
        "transitive": add_artifact(builder, "the attestation's signature", subject=stale_attestation),
    }
    valid = {"sbom": add_artifact(builder, "the other platform's SBOM", subject=unchanged)}
    # An image is never dropped, even if its tag looks like a signature's.
    tags = {"latest": index, changed["digest"].replace(":", "-"): changed} | valid
    result = thin_image(builder.write_layout(tmp_path / "image", tags | stale))
    assert set(result.dropped_signatures) == set(map(get_blob_path, [stale_attestation, *stale.values()]))
    assert_layout_is_valid(result.path)
    files = read_tree(result.path)
    roots = json.loads(files["index.json"])["manifests"]
    assert [root["annotations"][TAG_ANNOTATION] for root in roots] == list(tags)
    new_image, *others = read_document(files, roots[0])["manifests"]
    assert others == [unchanged, valid_attestation] and new_image["platform"] == changed["platform"]
    copy_image(tool, f"oci:{result.path}:latest", f"oci:{tmp_path}/amd64:latest", "--override-arch", "amd64")
    assert read_tree(convert_and_unpack(tool, f"oci:{tmp_path}/amd64:latest", tmp_path)) == THIN_FILES


def test_platforms_that_were_not_pulled_are_left_alone(tmp_path):
    builder = LayoutBuilder()
    absent = LayoutBuilder().add_image([{"k": FATBIN}], architecture="arm64")
    image = builder.write_layout(tmp_path / "image", {"latest": builder.add_index([builder.add_image(LAYERS), absent])})
    result = thin_image(image)
    files = read_tree(image)
    assert read_document(files, json.loads(files["index.json"])["manifests"][0])["manifests"][1] == absent
    assert [outcome.name for outcome in result.libraries] == ["lib/k"]


def test_a_new_descriptor_has_nothing_that_describes_the_old_bytes(tmp_path):
    annotations = {"io.github.containers.zstd-chunked.manifest-position": "1:2:3:1", "org.example.note": "kept"}
    fields = {"annotations": annotations, "urls": ["https://example.invalid/layer"]}
    files = read_tree(thin_image(write_image(tmp_path / "image", LAYERS, layer_fields=fields)).path)
    base, top = read_document(files, json.loads(files["index.json"])["manifests"][0])["layers"]
    assert base.items() >= fields.items() and top["annotations"] == {"org.example.note": "kept"} and "urls" not in top


def test_verify_compares_the_config(tmp_path):
    original, other = write_image(tmp_path / "a", LAYERS), write_image(tmp_path / "b", LAYERS, architecture="arm64")
    with pytest.raises(multidiff.VerificationError, match="architecture"):
        multidiff.verify(other, against=original)


def damage_top_layer(builder, transform):
    descriptor = builder.add_image(LAYERS, compression="")
    path = get_blob_path(read_document(builder.files, descriptor)["layers"][1])
    data = builder.files.pop(path)
    if transform:
        builder.files[path] = transform(data)
    return descriptor


def add_image_with_config(builder, config, layer_count=1):
    layer = builder.add_blob(LAYER_TYPE, build_layer(LAYERS[1]))
    return builder.add_manifest(builder.add_blob(CONFIG_TYPE, config), [layer] * layer_count)


def add_nested_indexes(builder, depth):
    return builder.add_index([add_nested_indexes(builder, depth - 1)]) if depth else builder.add_image(LAYERS)


INVALID_IMAGES = {
    "is missing": lambda builder: damage_top_layer(builder, None),
    "is damaged: its digest": lambda builder: damage_top_layer(builder, lambda data: data.replace(b".nv.", b".NV.")),
    "is damaged: it has 1000 bytes": lambda builder: damage_top_layer(builder, lambda data: data[:1000]),
    "the tar archive in .* is damaged": lambda builder: add_image_with_config(builder, build_config([b"other"])),
    "2 diff IDs for 1 layers": lambda builder: add_image_with_config(builder, build_config([b"", b""])),
    "the limit is 1024": lambda builder: add_image_with_config(builder, build_config([b""] * 1025), 1025),
    "not valid JSON": lambda builder: add_image_with_config(builder, b"[" * 100_000),
    "rootfs is not an object": lambda builder: add_image_with_config(builder, {"rootfs": []}),
    "not a sha256 or sha512 digest": lambda builder: builder.add_image(LAYERS) | {"digest": "sha256:../../../a"},
    "nested more than 8 deep": lambda builder: add_nested_indexes(builder, 8),
    "more than 4096 manifests": lambda builder: builder.add_index([builder.add_image(LAYERS)] * 4096),
    "encrypted": lambda builder: builder.add_image(LAYERS, layer_fields={"mediaType": f"{LAYER_TYPE}+gzip+encrypted"}),
    "a is a hard link to ../b": lambda builder: builder.add_image([{"a": HardLink("../b")}]),
    "too many symbolic links": lambda builder: builder.add_image([{"a": Symlink("a"), "a/b": FATBIN}]),
}


@pytest.mark.parametrize("cause", INVALID_IMAGES)
def test_an_invalid_image_is_refused_and_unchanged(tmp_path, cause):
    builder = LayoutBuilder()
    image = builder.write_layout(tmp_path / "image", {"latest": INVALID_IMAGES[cause](builder)})
    for run_command in (thin_image, multidiff.inspect, multidiff.verify):
        with pytest.raises(multidiff.MultidiffError, match=f"image: is not a valid container image: .*{cause}"):
            run_command(image)
    assert read_tree(image) == builder.files


def test_the_file_listing_is_limited_across_images(tmp_path, monkeypatch):
    monkeypatch.setattr(file_system, "MAX_LISTING_SIZE", 1500)
    builder = LayoutBuilder()
    images = {name: builder.add_image(LAYERS, architecture=name) for name in ("amd64", "arm64")}
    multidiff.verify(builder.write_layout(tmp_path / "one", {"latest": images["amd64"]}))
    with pytest.raises(multidiff.MultidiffError, match="file listing exceeds the limit"):
        thin_image(builder.write_layout(tmp_path / "two", images))


def test_a_docker_manifest_cannot_name_a_file_outside_its_archive(tmp_path):
    layer = build_layer(LAYERS[1])
    write_tree(tmp_path, {"outside.tar": layer})
    for layer_path in ("../outside.tar", f"{tmp_path}/outside.tar", "link"):
        manifest = json.dumps([{"Config": "config", "Layers": [layer_path]}]).encode()
        entries = {
            "link": Symlink(f"{tmp_path}/outside.tar"),
            "config": build_config([layer]),
            "manifest.json": manifest,
        }
        with pytest.raises(multidiff.MultidiffError, match="is missing, or is a link that leads out"):
            thin_image(write_archive(tmp_path / "image.tar", entries))
    assert (tmp_path / "outside.tar").read_bytes() == layer


def test_a_tar_archive_with_another_manifest_is_not_an_image(tmp_path):
    archive = thin_image(
        write_archive(tmp_path / "app.tar", {"manifest.json": b'{"name": "app"}', "lib/k": FATBIN})
    ).path
    with tarfile.open(archive) as members:
        assert members.extractfile("lib/k").read() == THIN_FILES["lib/k"]
