"""Engine connectors. Each imports its engine, and uses only the client's public API."""
