"""Links between nodes: the reader's end, the owner's end, and their messages."""
