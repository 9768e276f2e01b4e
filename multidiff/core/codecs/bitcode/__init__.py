"""The LLVM bitcode codec. It parses bits into items, and codes items as tokens that are stable under insertions."""
