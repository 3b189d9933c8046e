"""What the client and the daemons must agree on: messages, formats, hashing and credentials.

It is the only part of the client that the daemons import.
"""
