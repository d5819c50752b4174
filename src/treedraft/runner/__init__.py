"""The device's side of the engine, which is all that every rank has."""
