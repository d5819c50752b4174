"""Files of prompts, and their results."""
