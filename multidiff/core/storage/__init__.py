"""The archive's on-disk structures: envelope, index and stream codings. `docs/format.md` is the specification."""
