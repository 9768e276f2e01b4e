"""Installers' file lists: a Python distribution's RECORD and a conda environment's conda-meta."""
