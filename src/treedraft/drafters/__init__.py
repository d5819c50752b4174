"""The sources of guesses. `base.Drafter` is the protocol, and `loading.open_drafters` picks them by name."""
