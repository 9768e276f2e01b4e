"""The instruction codec, which stores machine code as an edit script over instruction records.

docs/format/instructions.md specifies it. Every constant is part of the format, except in `aligner`, `event_selection`
and `front_ends`, which only the encoder runs.
"""
