"""What both daemons share: addresses, gRPC, HTTP, metrics and the life cycle."""
