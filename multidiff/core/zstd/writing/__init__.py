"""Writing blocks with the same decisions as libzstd. Recipes depend on every decision, so the output is frozen."""
