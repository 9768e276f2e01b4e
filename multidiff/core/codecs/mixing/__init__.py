"""Integer context mixing: a binary arithmetic coder, and a logistic mixer that combines predictions of one bit."""
