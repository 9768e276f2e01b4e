"""The context-mixing model for instructions, which codes each field as binary decisions instead of an edit script."""
