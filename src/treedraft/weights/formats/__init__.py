"""How files store quantised matrices: a reader for each format, which gives a `Matrix`."""
