"""The codecs: reversible transforms from segments to streams that compress well against a parent block's streams."""
