"""The connection to a node: its stream and socket, its mapped pools, threads and deadlines."""
