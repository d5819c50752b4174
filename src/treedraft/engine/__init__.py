"""Scheduling requests and running their rounds. `startup.start_engine` puts the parts together."""
