"""A load: its state machine, the driver that does its I/O, and where its pages come from."""
