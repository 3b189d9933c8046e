"""What a node tells the routers, and what it asks them."""
