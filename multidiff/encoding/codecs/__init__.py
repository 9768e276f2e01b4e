"""The Python parts of the codecs' encoders. Their kernels and all decoders are in `core/codecs`."""
