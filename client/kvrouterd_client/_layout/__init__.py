"""How an engine's tensors become pages: groups, bands, shards and the namespace."""
