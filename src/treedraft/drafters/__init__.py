"""The sources of guesses. `base.Drafter` is the protocol, and `registry.open_drafters` picks them by name."""
