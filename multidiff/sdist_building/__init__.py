"""`sdist`: turns the wheels of one release into one sdist, whose backend is `runtime/sdist`."""
