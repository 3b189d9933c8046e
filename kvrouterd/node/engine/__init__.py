"""What engines ask of a node: sessions, registrations, stores, lookups and handoffs."""
