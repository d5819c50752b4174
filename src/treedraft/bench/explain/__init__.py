"""The page that shows one reply round by round."""
