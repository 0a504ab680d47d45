"""A web server on the loopback address that also answers as the Hugging Face Hub does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        body = self.server.pages.get(path)
        status = self.server.status or (404 if body is None else 200)
        body = body or b""
        self.server.gets += [path] * (self.command == "GET")
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Type", "text/html" if body.startswith(b"<") else "application/octet-stream")
        self.send_header("ETag", f'"{digest(body)}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.cut])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.gets, self.status, self.cut, self.commit = {}, [], None, None, "0" * 40
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def publish(self, files, configs=None, revision=None):
        """The set `owner/name`, as the hub's API shows it."""
        self.commit = digest(repr(files).encode())
        siblings = [{"rfilename": path, "size": len(body), "blobId": digest(body)} for path, body in files.items()]
        info = {"id": "owner/name", "sha": self.commit, "siblings": siblings, "cardData": {"configs": configs}}
        self.pages["/api/datasets/owner/name" + (f"/revision/{revision}" if revision else "")] = json.dumps(
            info
        ).encode()
        self.pages |= {f"/datasets/owner/name/resolve/{self.commit}/{path}": body for path, body in files.items()}


def digest(body):
    return hashlib.sha1(body).hexdigest()
