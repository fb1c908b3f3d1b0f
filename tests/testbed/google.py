"""Fakes of Google's token endpoint and of the part of the Cloud Storage XML API that object stores use."""

import base64
import email.utils
import hashlib
import itertools
import json
import re
import secrets
import threading
import time
from pathlib import Path
from urllib.parse import unquote
from xml.sax.saxutils import escape

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from testbed.web import Reply, Request, Server


def _decode(part: str) -> bytes:
    return base64.urlsafe_b64decode(part + "=" * (-len(part) % 4))


def _encode(value: dict) -> str:
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


class ServiceAccount(Server):
    """A key file, and the endpoint that trades assertions signed with it for access tokens or ID tokens."""

    email = "writer@testbed.invalid"

    def __init__(self, folder: Path):
        super().__init__()
        self._key = rsa.generate_private_key(65537, 2048)
        self.issued: dict[str, dict] = {}
        """The claims for which each token was given."""
        pem = self._key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        self.key_file = folder / "service-account.json"
        content = {"type": "service_account", "project_id": "testbed", "client_email": self.email}
        content |= {"private_key_id": "1", "private_key": pem.decode(), "token_uri": f"{self.url}/token"}
        self.key_file.write_text(json.dumps(content))

    def claims(self, jwt: str) -> dict | None:
        """The claims of a live JWT that this account signed."""
        signed, _, signature = jwt.rpartition(".")
        try:
            self._key.public_key().verify(_decode(signature), signed.encode(), padding.PKCS1v15(), hashes.SHA256())
        except (InvalidSignature, ValueError):
            return None
        claims = json.loads(_decode(signed.split(".")[1]))
        return claims if claims["iss"] == self.email and claims["exp"] > time.time() else None

    def serve(self, request: Request) -> Reply:
        claims = self.claims(request.form.get("assertion", ""))
        grant = request.form.get("grant_type") == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        if not (grant and claims and claims.get("aud") == f"{self.url}/token"):
            return Reply.of({"error": "invalid_grant"}, 400)
        if "target_audience" in claims:
            payload = {"aud": claims["target_audience"], "exp": int(time.time()) + 3600}
            token = f"{_encode({'alg': 'RS256'})}.{_encode(payload)}.{secrets.token_urlsafe(12)}"
            self.issued[token] = claims
            return Reply.of({"id_token": token})
        token = secrets.token_urlsafe(12)
        self.issued[token] = claims
        return Reply.of({"access_token": token, "token_type": "Bearer", "expires_in": 3600})


def _xml(tag: str, *children: str, **leaves: object) -> str:
    inner = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in leaves.items())
    return f"<{tag}>{inner}{''.join(children)}</{tag}>"


def _etag(data: bytes) -> str:
    return f'"{hashlib.sha256(data).hexdigest()[:32]}"'


class Gcs(Server):
    """One bucket, in memory, with generation preconditions, multipart uploads and short pages."""

    root = "gs://lake"
    access_token = "gcs-dummy-token"
    PAGE = 5

    def __init__(self, account: ServiceAccount):
        self.account = account
        self.uploads: dict[str, dict[int, bytes]] = {}
        self._objects: dict[str, tuple[bytes, int, float]] = {}
        self._numbers = itertools.count(1)
        self._state = threading.RLock()
        super().__init__()

    def profile(self) -> dict:
        return {"prefix": self.root, "endpoint": self.url, "access_token": self.access_token, "allow_http": True}

    def keys(self, prefix: str) -> list[str]:
        with self._state:
            return sorted(key for key in self._objects if key.startswith(f"{prefix}/"))

    def get(self, key: str) -> bytes:
        return self._objects[key][0]

    def put(self, key: str, data: bytes) -> None:
        with self._state:
            self._objects[key] = (data, next(self._numbers), time.time())

    def delete(self, key: str) -> None:
        with self._state:
            del self._objects[key]

    def serve(self, request: Request) -> Reply:
        token = request.bearer
        if token != self.access_token and token not in self.account.issued and not self.account.claims(token):
            return Reply(401, _xml("Error", Code="AuthenticationRequired").encode())
        bucket, _, key = unquote(request.path).removeprefix("/").partition("/")
        if bucket != "lake":
            return Reply(404, _xml("Error", Code="NoSuchBucket").encode())
        with self._state:
            if not key:
                return self._list(request.query)
            if "uploads" in request.query or "uploadId" in request.query:
                return self._multipart(request, key)
            return self._object(request, key)

    def _headers(self, key: str) -> dict[str, str]:
        data, generation, modified = self._objects[key]
        return {
            "etag": _etag(data),
            "x-goog-generation": str(generation),
            "last-modified": email.utils.formatdate(modified, usegmt=True),
            "content-length": str(len(data)),
        }

    def _object(self, request: Request, key: str) -> Reply:
        data, generation, _ = self._objects.get(key, (None, 0, 0))
        if int(request.headers.get("x-goog-if-generation-match", generation)) != generation:
            return Reply(412, _xml("Error", Code="PreconditionFailed").encode())
        if request.method == "PUT":
            self.put(key, request.body)
            return Reply(200, headers=self._headers(key))
        if data is None:
            return Reply(404, _xml("Error", Code="NoSuchKey").encode())
        if request.method == "DELETE":
            self.delete(key)
            return Reply(204)
        if "range" not in request.headers:
            return Reply(200, data, self._headers(key))
        first, last = request.headers["range"].removeprefix("bytes=").split("-")
        start = int(first) if first else max(0, len(data) - int(last))
        part = data[start : int(last) + 1 if first and last else None]
        span = f"bytes {start}-{start + len(part) - 1}/{len(data)}"
        return Reply(206, part, self._headers(key) | {"content-range": span})

    def _multipart(self, request: Request, key: str) -> Reply:
        if "uploads" in request.query:
            upload = str(next(self._numbers))
            self.uploads[upload] = {}
            return Reply(200, _xml("InitiateMultipartUploadResult", Key=key, UploadId=upload).encode())
        upload = request.query["uploadId"]
        if upload not in self.uploads:
            return Reply(404, _xml("Error", Code="NoSuchUpload").encode())
        if request.method == "PUT":
            self.uploads[upload][int(request.query["partNumber"])] = request.body
            return Reply(200, headers={"etag": _etag(request.body)})
        stored = self.uploads.pop(upload)
        if request.method == "DELETE":
            return Reply(204)
        parts = [stored[int(number)] for number in re.findall(rb"<PartNumber>(\d+)<", request.body)]
        if any(len(part) < 5 << 20 for part in parts[:-1]):
            return Reply(400, _xml("Error", Code="EntityTooSmall").encode())
        self.put(key, b"".join(parts))
        result = _xml("CompleteMultipartUploadResult", Key=key, ETag=_etag(self.get(key)))
        return Reply(200, result.encode(), self._headers(key))

    def _list(self, query: dict[str, str]) -> Reply:
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        entries = {}
        for key, (data, _, modified) in self._objects.items():
            if not key.startswith(prefix):
                continue
            if delimiter and delimiter in key[len(prefix) :]:
                folder = key[: key.index(delimiter, len(prefix)) + 1]
                entries[folder] = _xml("CommonPrefixes", Prefix=folder)
            else:
                stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(modified))
                entries[key] = _xml("Contents", Key=key, Size=len(data), LastModified=stamp, ETag=_etag(data))
        start = query.get("continuation-token") or query.get("start-after", "")
        names = sorted(name for name in entries if name > start)
        page = names[: min(self.PAGE, int(query.get("max-keys", self.PAGE)))]
        more = {"NextContinuationToken": page[-1]} if len(names) > len(page) else {}
        return Reply(200, _xml("ListBucketResult", *sorted(entries[name] for name in page), **more).encode())
