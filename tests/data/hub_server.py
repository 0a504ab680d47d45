"""A web server on the loopback address that also answers as the Hugging Face Hub does.

As `huggingface_hub`'s source and tests show the Hub to, it lists a tree in pages that a Link header joins, cuts the
`siblings` of a dataset's info short without saying so, and answers too many requests with 429 and a RateLimit header.
"""

import functools
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlencode

import yaml

PAGE = MOST_SIBLINGS = 3
_API = re.compile(r"/api/datasets/owner/name(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"/datasets/owner/name/resolve/([^/]+)/(.*)")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, (raw_path, _, query) = self.server, self.path.partition("?")
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path, self.extra = unquote(raw_path), {}
        server.gets += [path] * (self.command == "GET")
        status, body = self.answer(raw_path, parse_qs(query) | parse_qs(form))
        self.extra |= {"ETag": f'"{digest(body)}"'} if server.has_etags else {}
        kind = "text/html" if body.startswith(b"<") else "application/octet-stream"
        if (
            status == 200
            and server.serves_ranges
            and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")))
        ):
            start, stop = int(asked[1]), min(int(asked[2] or len(body)) + 1, len(body))
            self.extra["Content-Range"] = f"bytes {start}-{stop - 1}/{len(body)}"
            status, body = server.on_range(path, start, stop) or 206, body[start:stop]
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "Content-Type": kind, **self.extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: server.cut])

    do_HEAD = do_POST = do_GET

    def answer(self, raw_path, arguments):
        raw_path = raw_path.replace(self.server.alias, "owner/name")
        server, path = self.server, unquote(raw_path)
        if server.status or path in server.pages:
            return server.status or 200, server.pages.get(path, b"")
        if found := _API.fullmatch(raw_path):
            server.api_requests += 1
            if server.api_requests in server.limited_requests:
                self.extra["RateLimit"] = '"api";r=0;t=1'
                return 429, b"{}"
            return self.from_api(found[1], unquote(found[2] or "main"), unquote(found[3] or ""), arguments)
        if (found := _RESOLVE.fullmatch(raw_path)) and (revision := server.revisions.get(unquote(found[1]))):
            self.extra["X-Repo-Commit"], files = revision
            return (200, files[unquote(found[2])]) if unquote(found[2]) in files else self.missing("EntryNotFound")
        return self.missing("RepoNotFound")

    def from_api(self, endpoint, revision, directory, arguments):
        if revision not in self.server.revisions:
            return self.missing("RevisionNotFound" if self.server.revisions else "RepoNotFound")
        commit, files = self.server.revisions[revision]
        entries = {
            path: {"type": "file", "path": path, "size": len(body), "oid": digest(body)} for path, body in files.items()
        }
        for parent in {path[: slash.start()] for path in files for slash in re.finditer("/", path)}:
            entries[parent] = {"type": "directory", "path": parent, "size": 0, "oid": digest(parent.encode())}
        if endpoint == "paths-info":
            return 200, json.dumps([entries[path] for path in arguments["paths"] if path in entries]).encode()
        if endpoint != "tree":
            siblings = [{"rfilename": path} for path in files][:MOST_SIBLINGS]
            return 200, json.dumps({"id": "owner/name", "sha": commit, "siblings": siblings}).encode()
        if directory and entries.get(directory, {}).get("type") != "directory":
            return self.missing("EntryNotFound")
        prefix, is_recursive = directory and f"{directory}/", arguments.get("recursive", [""])[0].lower() == "true"
        inside = [path for path in sorted(entries) if path.startswith(prefix)]
        listed = [entries[path] for path in inside if is_recursive or "/" not in path[len(prefix) :]]
        start = int(arguments.get("cursor", [0])[0])
        if start + PAGE < len(listed):
            query = urlencode(arguments | {"cursor": [start + PAGE]}, doseq=True)
            self.extra["Link"] = f'<{self.server.url}{self.path.partition("?")[0]}?{query}>; rel="next"'
        return 200, json.dumps(listed[start : start + PAGE]).encode()

    def missing(self, code):
        self.extra["X-Error-Code"] = code
        return 404, b""

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.pages, self.gets, self.status, self.cut = {}, [], None, None
        self.alias = "owner/name"  # another name under which the dataset is served
        self.has_etags = self.serves_ranges = True
        self.on_range = lambda path, start, stop: None  # It may return a status to answer with.
        self.revisions, self.api_requests, self.limited_requests = {}, 0, ()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up once it has seen the headers."""

    def publish(self, files, configs=None, revision="main"):
        """Makes a commit of the dataset `owner/name`."""
        if configs:
            files = files | {"README.md": f"---\n{yaml.safe_dump({'configs': configs})}---\n".encode()}
        commit = digest(repr(files).encode())
        self.revisions |= dict.fromkeys([commit, revision], (commit, files))


@functools.lru_cache(8)
def digest(body):
    return hashlib.sha1(body).hexdigest()
