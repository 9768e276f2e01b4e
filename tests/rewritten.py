"""Creates packed and thin copies of a file."""

import multidiff


def pack_beside(path, **options):
    """Pack `path` into its own directory. Fail if it is left unchanged, since that would pass many tests."""
    result = multidiff.pack(path, path.with_name(f"packed-{path.name}"), effort="fast", **options)
    assert [outcome.reason for outcome in result.libraries] == [None]
    return result.path


def read_thinned(archive, tmp_path, arch, **options):
    """Return the thinned bytes of the archive's only file."""
    return archive.extract_file(tmp_path / "thin", arch=arch, force=True, **options).path.read_bytes()
