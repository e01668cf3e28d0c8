"""An HTTP proxy on loopback that records requests, and spoils those that it is told to."""

import http.client
import socket
import threading
from collections import deque
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FaultyProxy(ThreadingHTTPServer):
    """Each entry of `faults` is used up by one request:

    `("answer", status, headers)`, `("cut upload",)`, `("cut download", after)`, `("flip upload",)`,
    `("flip download",)`, `("lose reply",)`, `("drop range",)`, `("stall",)` or `("stall download", after)`.
    """

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port = upstream_port
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.faults = deque()
        self.requests = []
        self.downloaded = self.uploaded = 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def reset(self):
        self.requests.clear()
        self.downloaded = self.uploaded = 0


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy = self.server
        proxy.requests.append((self.command, self.path, self.headers))
        fault, *details = proxy.faults.popleft() if proxy.faults else (None,)
        if fault in ("cut upload", "stall"):
            proxy.closing.wait(None) if fault == "stall" else self.rfile.read(1_500_000)
            return self._cut()
        body = self._body()
        proxy.uploaded += len(body)
        if fault == "answer":
            return self._send(details[0], {"Content-Length": "6", **details[1]}, b"<html>")
        dropped = {"transfer-encoding", "range" if fault == "drop range" else ""}
        headers = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        with closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)) as upstream:
            upstream.request(self.command, self.path, _flipped(body) if fault == "flip upload" else body, headers)
            response = upstream.getresponse()
            content = response.read()
        proxy.downloaded += len(content)
        if fault != "lose reply":
            content = _flipped(content) if fault == "flip download" else content
            self._send(response.status, response.headers, content[: details[0]] if details else content)
        if fault == "stall download":
            proxy.closing.wait(None)
        return self._cut() if fault in ("lose reply", "cut download", "stall download") else None

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def log_message(self, *_):
        pass

    def _body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline().strip() or b"-1", 16):
            if size < 0:
                raise ConnectionResetError
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _send(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content)

    def _cut(self):
        self.close_connection = True
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)


def _flipped(content):
    return content[:-1] + bytes([content[-1] ^ 1])
