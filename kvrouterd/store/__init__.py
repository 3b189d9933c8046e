"""Which page is where, who has claimed it, and what goes next. No I/O, no clock, no threads."""
