"""A stand-in Hub on loopback, which the real client talks to."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.loopback import running

WRITE_TOKEN = "hf_writeSecret0123456789"
READ_TOKEN = "hf_readSecret0123456789"
COMMIT = "c" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # id (with "datasets/" before a data set's), then path, then bytes
        self.uploads = []  # every (id, path, bytes) that was ever committed
        self.refuses_commits_to = set()
        self.private = set()

    def client_environment(self, home):
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1", "HF_TOKEN": ""}


def serve():
    return running(Hub())


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), "X_Repo_Commit": COMMIT, **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    @property
    def _may_write(self):
        return self.headers.get("Authorization") == f"Bearer {WRITE_TOKEN}"

    def do_POST(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path == "/api/validate-yaml":
            return self._reply({})
        if not self._may_write:
            return self._reply({"error": "Invalid credentials"}, 403 if READ_TOKEN in str(self.headers) else 401)
        if path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'user'}/{request['name']}"
            if name not in hub.repos and (request.get("private") or request.get("visibility") == "private"):
                hub.private.add(name)
            hub.repos.setdefault(name, {})
            return self._reply({"url": f"{hub.url}/{name}"})
        name, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self._reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if name in hub.refuses_commits_to:
            return self._reply({"error": "storage is full"}, 400)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                content = hub.repos[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                hub.uploads.append((name, line["value"]["path"], content))
            elif line["key"] == "deletedFile":
                del hub.repos[name][line["value"]["path"]]
        return self._reply({"commitUrl": f"{hub.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def do_GET(self):
        repos, path = self.server.repos, unquote(urlsplit(self.path).path)
        if file := re.fullmatch(r"/(.+?)/resolve/[^/]+/(.+)", path):
            content = repos.get(file[1], {}).get(file[2])
            if content is None:
                return self._reply({}, 404, X_Error_Code="EntryNotFound" if file[1] in repos else "RepoNotFound")
            return self._reply(content, ETag=f'"{hashlib.sha1(content).hexdigest()}"')
        api = re.fullmatch(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/([\w-]+)(?:/[^/]+(?:/(.+))?)?)?", path)
        files = api and repos.get(api[2] if api[1] == "models" else f"datasets/{api[2]}")
        if files is None:
            return self._reply({}, 404, X_Error_Code="RepoNotFound")
        if api[3] == "auth-check":
            return self._reply({}, 200 if self._may_write else 403)
        if api[3] == "tree":
            listed = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            return self._reply({}, 404, X_Error_Code="EntryNotFound") if api[4] else self._reply(listed)
        about = {"id": api[2], "sha": COMMIT, "private": api[2] in self.server.private}
        return self._reply(about | {"siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET
