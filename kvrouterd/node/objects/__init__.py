"""The tier below disk: what the object store holds, reading it for loads, and writing to it."""
