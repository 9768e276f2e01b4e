"""The cubin codec predicts the sections that repeat information in the SASS. docs/format/cubin.md specifies it."""
