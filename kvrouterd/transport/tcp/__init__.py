"""Links over the kernel's own TCP, with or without TLS."""
