"""How much to draft and verify in each round. None of it can change the output."""
