"""The part of a self-extracting sdist that runs during an installation. `docs/sdist.md` describes it."""
