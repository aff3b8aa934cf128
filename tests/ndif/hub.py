"""A loopback stand-in for the Hugging Face Hub: ``python hub.py FOLDER PORT``.

``FOLDER/<org>/<name>`` is the text-generation repo ``<org>/<name>``. It is read afresh for each
request, so repos can be added at any time. Its one revision is ``main``.
"""

import hashlib
import json
import math
import re
import sys
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
ROUTES = {
    "record": rf"/api/models/{REPO}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/models/{REPO}/tree/(?P<revision>[^/]+)/?(?P<path>.*)",
    "file": rf"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)",
}


def digest(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()


def count_parameters(checkpoint: bytes) -> int:
    """Count the elements of a safetensors file from its header."""
    length = int.from_bytes(checkpoint[:8], "little")
    header = json.loads(checkpoint[8 : 8 + length])
    return sum(math.prod(item["shape"]) for name, item in header.items() if name != "__metadata__")


class Repo:
    """The present contents of a folder, which must be small enough to hold in memory."""

    def __init__(self, name: str, folder: Path):
        self.name = name
        self.files = {
            path.relative_to(folder).as_posix(): path.read_bytes()
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }
        self.commit = digest(json.dumps(self.tree("")).encode())

    def record(self) -> dict:
        record = {
            "id": self.name,
            "sha": self.commit,
            "library_name": "transformers",
            "pipeline_tag": "text-generation",
            "siblings": [
                {"rfilename": file["path"], "size": file["size"], "blobId": file["oid"]}
                for file in self.tree("")
            ],
        }
        checkpoints = [data for path, data in self.files.items() if path.endswith(".safetensors")]
        if checkpoints:
            total = sum(map(count_parameters, checkpoints))
            record["safetensors"] = {"parameters": {}, "total": total}
        return record

    def tree(self, folder: str) -> list[dict]:
        return [
            {"type": "file", "path": path, "size": len(content), "oid": digest(content)}
            for path, content in self.files.items()
            if Path(path).is_relative_to(folder)
        ]


class Handler(BaseHTTPRequestHandler):
    """Answers with the status codes and headers that huggingface_hub goes by."""

    def __init__(self, root: Path, *args):
        self.root = root
        super().__init__(*args)

    def do_GET(self):
        url = unquote(urlsplit(self.path).path)
        for route, pattern in ROUTES.items():
            if match := re.fullmatch(pattern, url):
                return self.answer(route, **match.groupdict())
        return self.refuse("RepoNotFound")

    do_HEAD = do_GET

    def answer(self, route: str, repo: str, revision: str | None, path: str = ""):
        found = Repo(repo, self.root / repo)
        if not found.files:
            return self.refuse("RepoNotFound")
        if revision not in (None, "main", found.commit):
            return self.refuse("RevisionNotFound")
        headers = {"X-Repo-Commit": found.commit}
        if route == "record":
            return self.reply(200, headers, json.dumps(found.record()).encode())
        if route == "tree" and (entries := found.tree(path)):
            return self.reply(200, headers, json.dumps(entries).encode())
        if route == "file" and path in found.files:
            content = found.files[path]
            return self.reply(200, headers | {"ETag": f'"{digest(content)}"'}, content)
        return self.reply(404, headers | {"X-Error-Code": "EntryNotFound"})

    def refuse(self, reason: str):
        self.reply(404, {"X-Error-Code": reason})

    def reply(self, status: int, headers: dict[str, str], body: bytes = b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


if __name__ == "__main__":
    root, port = sys.argv[1:]
    ThreadingHTTPServer(("127.0.0.1", int(port)), partial(Handler, Path(root))).serve_forever()
