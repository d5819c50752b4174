"""The wire formats: what a request may hold, and how its reply is written. A file for each route."""
