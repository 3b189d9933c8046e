"""What operators ask of a node: prefetch, pin, replicate, drain and clear."""
