"""A node that sends its page messages empty, to take the wire out. Pages must be zeros."""

from kvrouterd.cli.main import main
from kvrouterd.transport.worker import Endpoint

send = Endpoint.send


def send_only_the_answer(endpoint, buffers, *arguments, **options):
    send(endpoint, [buffers[0], *(buffer[:0] for buffer in buffers[1:])], *arguments, **options)


Endpoint.send = send_only_the_answer
main()
