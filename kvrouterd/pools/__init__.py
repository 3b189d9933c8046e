"""The memory that holds pages."""
