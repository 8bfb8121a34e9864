"""Prints what a client sees of the raw TCP server, in each way that a connection can go."""

import os
import socket
import struct
import sys
import threading

host = sys.argv[1]


def connect(order):
    client = socket.create_connection((host, 7000))
    client.sendall(order)
    return client


def rest(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


def what_the_server_saw():
    return rest(connect(b"?")).decode()


def addresses():
    return connect(b"").getpeername()[:2]


def the_server_speaks_first():
    return rest(socket.create_connection((host, 7001)))


def a_closed_port():
    socket.create_connection((host, 9))


def a_silent_host():
    socket.create_connection(("203.0.113.1", 80), timeout=0.2)


def an_echo_outlasts_the_clients_end():
    client, data = connect(b"e"), os.urandom(8 << 20)
    threading.Thread(target=lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR))).start()
    return rest(client) == data


def the_client_writes_on_after_the_servers_end():
    with connect(b"h") as client:
        said = rest(client)
        client.sendall(bytes(3 << 20))
    return said, what_the_server_saw()


def the_server_resets():
    client = connect(b"r")
    print(client.recv(7, socket.MSG_WAITALL))
    client.sendall(b".")
    return rest(client)


def the_client_resets():
    with connect(b"d") as client:
        client.recv(1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return what_the_server_saw()


def writing_to_a_server_that_has_gone():
    client = connect(b".")
    rest(client)
    try:
        for _ in range(1 << 12):
            client.sendall(bytes(1 << 16))
    except ConnectionError:
        return "fails"


def urgent_data():
    with connect(b"uab") as client:
        client.send(b"!", socket.MSG_OOB)
        client.sendall(b"cd")
    return what_the_server_saw()


def a_stalled_reader_stalls_the_server():
    client = connect(b"f")
    sent = int(what_the_server_saw())
    return sent < 32 << 20, len(rest(client)) == sent


for case in (
    addresses,
    the_server_speaks_first,
    a_closed_port,
    a_silent_host,
    an_echo_outlasts_the_clients_end,
    the_client_writes_on_after_the_servers_end,
    the_server_resets,
    the_client_resets,
    writing_to_a_server_that_has_gone,
    urgent_data,
    a_stalled_reader_stalls_the_server,
):
    try:
        print(case.__name__, case())
    except OSError as error:
        print(case.__name__, type(error).__name__)
