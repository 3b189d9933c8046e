"""The node: the services and the delivery pipeline that join store, pool and transport."""
