"""The daemons' settings: one schema behind flags, variables and a TOML file."""
