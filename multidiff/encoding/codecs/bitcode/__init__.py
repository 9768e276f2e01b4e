"""The bitcode codec's encoder, and the bitcode queries that the planner and the scanner use."""
