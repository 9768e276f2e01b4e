"""Packs the libraries of a batch, individually or with a shared store. The entry point is `grouping.py`."""
