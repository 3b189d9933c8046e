"""The router: which nodes hold which pages."""
