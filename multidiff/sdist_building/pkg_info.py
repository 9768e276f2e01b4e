"""Merges the wheels' metadata into the sdist's PKG-INFO, which resolvers read instead of building the sdist."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from email.message import Message

_BODY = "description"
_FIELDS_OF_VERSION_2_4 = {"license-expression", "license-file"}
_REWRITTEN_FIELDS = ("metadata-version", "name", "version", "dynamic")
# Poetry uses the values of these fields even if they are dynamic, so one wheel's values cannot serve as a hint.
_RESOLVER_FIELDS = ("requires-dist", "requires-python", "provides-extra")


def build_pkg_info(metadata: Sequence[Message], license_names: Collection[str]) -> tuple[bytes, list[str]]:
    """Return PKG-INFO, and the fields that it marks as dynamic because they differ between the wheels.

    `license_names` are the licence files that the sdist contains. PyPI refuses an sdist that names any other.
    """
    first, all_fields = metadata[0], list(map(_group_fields, metadata))
    dynamic = {
        name
        for name in set().union(*all_fields)
        if any(fields.get(name) != all_fields[0].get(name) for fields in all_fields)
    }
    if set(all_fields[0].get("license-file", ())) - set(license_names):
        dynamic.add("license-file")
    dynamic -= set(_REWRITTEN_FIELDS)
    omitted = {*_REWRITTEN_FIELDS, *dynamic.intersection(_RESOLVER_FIELDS)}
    headers = [
        (name, value)
        for name, value in first.raw_items()
        if name.lower() not in omitted and (name.lower() != "license-file" or value in license_names)
    ]
    # `Dynamic` exists from version 2.2, and the sdist format requires that version.
    min_version = "2.4" if any(_FIELDS_OF_VERSION_2_4.intersection(fields) for fields in all_fields) else "2.2"
    version = max(min_version, *(message.get("Metadata-Version", "").strip() for message in metadata))
    dynamic_names = sorted(map(str.title, dynamic))
    headers = [("Metadata-Version", version), ("Name", first["Name"]), ("Version", first["Version"]), *headers]
    lines = (f"{name}: {value}\n" for name, value in [*headers, *(("Dynamic", name) for name in dynamic_names)])
    body = _get_body(first)
    return ("".join(lines) + (body and f"\n{body}")).encode(errors="surrogateescape"), dynamic_names


def _get_body(message: Message) -> str:
    return str(message.get_payload())


def _group_fields(message: Message) -> dict[str, list[str]]:
    """Return the values of each field by its lowercase name. They are sorted, since their order has no meaning."""
    fields = defaultdict(list)
    for name, value in [*message.raw_items(), (_BODY, _get_body(message))]:
        if value.strip():
            fields[name.lower()].append(value.strip())
    return {name: sorted(values) for name, values in fields.items()}
