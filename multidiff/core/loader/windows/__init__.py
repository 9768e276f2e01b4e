"""The stub in a packed Windows file. It rebuilds the code at load time, for the GPUs that the registry lists."""
