"""A package index on localhost, whose answers a test can set."""

import base64
import contextlib
import functools
import hashlib
import http.server
import io
import tarfile
import threading
import urllib.parse

from drafts import PRELUDE, SOURCES

SETUP = (
    'setup(**about | dict(version="{}", license="MIT"), ext_modules=[CUDAExtension("ops", both)])\n'
)


def sdist(version, more=""):
    """The bytes of my-ops at this version. `more` goes before the call of setup()."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, text in {**SOURCES, "setup.py": PRELUDE + more + SETUP.format(version)}.items():
            member = tarfile.TarInfo(f"my_ops-{version}/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return stream.getvalue()


class _Handler(http.server.BaseHTTPRequestHandler):
    def __init__(self, server_state, *arguments):
        self.state = server_state
        super().__init__(*arguments)

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        answers, login = self.state.answers, self.state.login
        path = urllib.parse.urlsplit(self.path).path
        status, headers, body = answers.get(self.path) or answers.get(path) or (404, {}, b"")
        given = self.headers.get("Authorization", "").removeprefix("Basic ")
        if login and base64.b64decode(given).decode() != login:
            status, headers, body = 401, {}, b""
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class Index:
    def __init__(self):
        self.url = ""
        self.login = None  # USER:PASSWORD, if it asks for one
        self.answers = {}  # by path, with or without a query: (status, headers, body)

    def put(self, path, body=b"", status=200, **headers):
        self.answers[path] = (status, {k.replace("_", "-"): v for k, v in headers.items()}, body)

    def publish(self, version, path=None, attributes="", root="/simple"):
        """Adds an sdist to the project's page. Gives its SHA-256."""
        path, content = path or f"/files/my_ops-{version}.tar.gz", sdist(version)
        sha256, page = hashlib.sha256(content).hexdigest(), f"{root}/my-ops/"
        link = f'<a href="{path}#sha256={sha256}" {attributes}>sdist</a>\n'.encode()
        self.put(path, content)
        self.put(page, self.answers.get(page, (0, 0, b""))[2] + link, Content_Type="text/html")
        return sha256


@contextlib.contextmanager
def running(tls=None):
    index = Index()
    handler = functools.partial(_Handler, index)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        index.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield index
        finally:
            server.shutdown()
