"""The kvrouterd daemons. This package has no public Python API: use the command line, gRPC or the client."""
