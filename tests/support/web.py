"""A small HTTP server on loopback, for the package index, the Hub and Google Cloud."""

import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        # gcsfs races two requests, and drops the slower.
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


def as_json(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def ranged(request, content, headers):
    """`content`, or the part of it that the request's Range asks for."""
    wanted = re.fullmatch(r"bytes=(\d*)-(\d*)", request.headers.get("Range", ""))
    if not wanted:
        return 200, headers, content
    first = int(wanted[1]) if wanted[1] else max(len(content) - int(wanted[2]), 0)
    last = min(int((wanted[1] and wanted[2]) or len(content)), len(content) - 1)
    return (
        206,
        {**headers, "Content-Range": f"bytes {first}-{last}/{len(content)}"},
        content[first : last + 1],
    )


class WebServer:
    """Subclasses define `answer(request) -> (status, headers, body)`.

    `fault(request)` may give an answer in its place, or the number of bytes after which the link is cut.
    """

    def __init__(self):
        self.requests, self.fault = [], lambda request: None
        owner = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle_any(self):
                self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                owner.requests.append(self.path)
                fault = owner.fault(self)
                status, headers, body = fault if isinstance(fault, tuple) else owner.answer(self)
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if isinstance(fault, int):
                    body, self.close_connection = body[:fault], True
                if self.command != "HEAD":
                    self.wfile.write(body)

            do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

            def log_message(self, *_):
                pass

        self._server = _Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(
            target=self._server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True
        ).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class Webhook(WebServer):
    def __init__(self):
        super().__init__()
        self.news = []

    @property
    def events(self):
        return [facts["event"] for facts in self.news]

    def answer(self, request):
        self.news.append(json.loads(request.body))
        return 200, {}, b""
