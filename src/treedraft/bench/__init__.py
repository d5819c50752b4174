"""Measuring and explaining speed, for `treedraft bench` and `treedraft explain`."""
