"""A server in a session, on port 8000 of the address given. It answers with the request that it got."""

import http.server
import json
import socket
import sys
import urllib.parse


class Mirror(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if upgrade := self.headers["upgrade"]:
            self.wfile.write(f"HTTP/1.1 101 Go\r\nconnection: upgrade\r\nupgrade: {upgrade}\r\n\r\n".encode())
            while piece := self.rfile.read1():
                self.wfile.write(piece.upper())
            self.close_connection = True
            return
        body = self.rfile.read(int(self.headers["content-length"] or 0)).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        reply = json.dumps({"method": self.command, "path": self.path, "headers": headers, "body": body})
        location = self.path.partition("?to=")[2]
        self.send_response(302 if location else 200)
        if location:
            self.send_header("location", urllib.parse.unquote(location))
            self.send_header("uri", urllib.parse.unquote(location))
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply.encode())

    do_PATCH = do_GET


class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6 if ":" in sys.argv[1] else socket.AF_INET


server = Server((sys.argv[1], 8000), Mirror)
print("ready", flush=True)
server.serve_forever()
