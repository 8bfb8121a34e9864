"""The hosts outside a test's Pod: DNS, the current directory over HTTP and TLS, PostgreSQL and raw TCP.

It ends when its standard input does.
"""

import contextlib
import http.server
import os
import queue
import select
import socket
import ssl
import struct
import sys
import threading

A, CNAME, AAAA = 1, 5, 28
WEB = [(A, "198.51.100.10"), (AAAA, "2001:db8::10")]
ZONE = {
    "web.test": WEB,
    "files.cdn.test": [(CNAME, "web.test")],
    "six.test": WEB[1:],
    "db.team.svc.test": WEB[:1],
    "answers.test": [(A, "198.51.100.11")],
    "rebound.test": [(A, "198.51.100.2")],
    # Too many for a datagram, so a client asks again over TCP.
    "many.test": [(A, f"203.0.113.{last}") for last in range(1, 100)] + WEB[:1],
}


def encoded(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


def records(name, wanted):
    for kind, value in ZONE[name]:
        if kind in (CNAME, wanted):
            family = socket.AF_INET if kind == A else socket.AF_INET6
            data = encoded(value) if kind == CNAME else socket.inet_pton(family, value)
            yield encoded(name) + struct.pack("!HHIH", kind, 1, 60, len(data)) + data
        if kind == CNAME:
            yield from records(value, wanted)


def answer(query, most):
    labels, at = [], 12
    while length := query[at]:
        labels.append(query[at + 1 : at + 1 + length].decode().lower())
        at += 1 + length
    name = ".".join(labels)
    with open("queries.log", "a") as log:
        print(name, file=log)
    found = list(records(name, query[at + 2])) if name in ZONE else []
    flags = 0x8180 if name in ZONE else 0x8183
    if sum(map(len, found)) > most:
        found, flags = [], flags | 0x200
    return query[:2] + struct.pack("!5H", flags, 1, len(found), 0, 0) + query[12 : at + 5] + b"".join(found)


def dns_over_udp(server):
    while True:
        query, client = server.recvfrom(2048)
        server.sendto(answer(query, 400), client)


def take(client, size):
    return client.recv(size, socket.MSG_WAITALL)


def dns_over_tcp(client):
    while length := take(client, 2):
        reply = answer(take(client, int.from_bytes(length)), 60000)
        client.sendall(len(reply).to_bytes(2) + reply)


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def web(client):
    Files(client, client.getpeername(), None)


def tls(client):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("server.pem")
    with context.wrap_socket(client, server_side=True) as secured:
        web(secured)
        secured.unwrap()


def postgres(client):
    """Lets anyone in, and answers each query with its text."""

    def send(kind, body):
        client.sendall(kind + (len(body) + 4).to_bytes(4) + body)

    def receive():
        return take(client, int.from_bytes(take(client, 4)) - 4)

    # A short message asks for encryption.
    while len(receive()) == 4:
        client.sendall(b"N")
    send(b"R", bytes(4))
    send(b"Z", b"I")
    while take(client, 1) == b"Q":
        send(b"C", receive())
        send(b"Z", b"I")


def reset(client):
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def drain(client):
    total = 0
    try:
        while piece := client.recv(1 << 16):
            total += len(piece)
    except OSError as error:
        return type(error).__name__
    return f"{total} bytes and an end"


seen = queue.Queue()


def raw(client):
    """The client's first byte says what to do. `?` tells what an earlier connection saw."""
    match client.recv(1):
        case b"?":
            client.sendall(seen.get().encode())
        case b"e":
            while piece := client.recv(1 << 16):
                client.sendall(piece)
        case b"h":
            client.sendall(b"bye")
            client.shutdown(socket.SHUT_WR)
            seen.put(drain(client))
        case b"d":
            client.sendall(b"!")
            seen.put(drain(client))
        case b"r":
            client.sendall(b"partial")
            client.recv(1)
            reset(client)
        case b"u":
            select.select([], [], [client])
            seen.put(f"{client.recv(1, socket.MSG_OOB)} beside {drain(client)}")
        case b"f":
            sent = 0
            while sent < 1 << 28 and select.select([], [client], [], 0.3)[1]:
                sent += client.send(bytes(1 << 16), socket.MSG_DONTWAIT)
            seen.put(str(sent))


def greet(client):
    client.sendall(b"hello")


def in_thread(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def serve(listener, handle):
    def one(client):
        with client, contextlib.suppress(OSError):
            handle(client)

    while True:
        in_thread(one, listener.accept()[0])


def listen(port):
    return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)


for port, handle in {53: dns_over_tcp, 80: web, 443: tls, 5432: postgres, 7000: raw, 7001: greet}.items():
    in_thread(serve, listen(port), handle)
for address in "198.51.100.53", "198.51.100.11":
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind((address, 53))
    in_thread(dns_over_udp, server)
# Its connections are made and never accepted.
unattended = listen(7002)
print("ready", flush=True)
sys.stdin.read()
os._exit(0)
