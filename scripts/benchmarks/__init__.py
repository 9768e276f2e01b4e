"""The benchmarks. In each module, `BENCHMARKS` maps names to functions, and `format_tables` renders their results."""
