"""The sources of guesses. `base.Drafter` is the protocol, and `loading.open_drafter` picks one by name."""
