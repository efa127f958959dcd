"""Stands between the product and the server, so that a test can act at a chosen request."""

import http.client
import re
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Exchange(BaseHTTPRequestHandler):
    """One request. If a rule neither forwards nor answers it, its connection is cut."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.close_connection = True
        self.path = re.sub(r"^http://[^/]*", "", self.path)  # As a proxy, it gets the whole URL.
        self.server.seen.append(f"{self.command} {self.path}")
        self.server.rule(self)

    do_PUT = do_POST = do_DELETE = do_GET

    def ask_server(self):
        connection = http.client.HTTPConnection("127.0.0.1", self.server.behind, timeout=60)
        try:
            connection.request(self.command, self.path, self.body, dict(self.headers))
            answer = connection.getresponse()
            return answer.status, answer.read(), answer.getheaders()
        finally:
            connection.close()

    def answer(self, status, body, headers=()):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    def forward(self):
        self.answer(*self.ask_server())

    def refuse(self, status, code, message=""):
        error = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        self.answer(status, error.encode())

    def handle(self):
        try:
            super().handle()
        except (OSError, http.client.HTTPException):  # One side was stopped, as the test meant.
            pass


class Relay(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, behind):
        super().__init__(("127.0.0.1", 0), Exchange)
        self.behind = behind
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self._tls = None
        self.rule = Exchange.forward
        self.released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def use_tls(self, folder):
        """Returns the file of its self-signed certificate."""
        key, certificate = folder / "key.pem", folder / "certificate.pem"
        request = ["openssl", "req", "-x509", "-noenc", "-newkey", "rsa:2048", "-subj", "/CN=relay"]
        request += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
        subprocess.run(request, check=True, capture_output=True)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(certificate, key)
        self.endpoint = self.endpoint.replace("http:", "https:")
        return certificate

    def get_request(self):
        connection, peer = super().get_request()
        return self._tls.wrap_socket(connection, True) if self._tls else connection, peer

    def once(self, method, text, action):
        """`action` takes the first request with `text` in its URL. The event tells of its arrival."""
        arrived, first = threading.Event(), threading.Lock()

        def rule(exchange):
            if exchange.command == method and text in exchange.path and first.acquire(False):
                arrived.set()
                action(exchange)
            else:
                exchange.forward()

        self.rule = rule
        return arrived

    def hold(self, method, text):
        """Leaves that request unanswered until `released` is set, and then cuts it."""
        return self.once(method, text, lambda _: self.released.wait())

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()
