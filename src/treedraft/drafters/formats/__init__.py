"""The published checkpoint layouts, as mappings from their configs onto the families of drafters."""
