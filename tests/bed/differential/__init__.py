"""The tables and helpers of test_differential.py."""
