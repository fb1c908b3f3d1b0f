"""Who may post, and how much."""

import gzip

import pytest

from harness.replica import HTTP, Replica
from harness.tokens import token, tokens
from sources.posting import PostedTable

PRINCIPALS = {
    "both": {"write": ["db.*"], "commit": ["db.*"]},
    "writer": {"write": ["db.*"]},
    "committer": {"commit": ["db.*"]},
    "elsewhere": {"write": ["other.*"], "commit": ["other.*"]},
}
MOST_BYTES = 1 << 20
ROW = [{"id": 1}]


def bearer(principal: str) -> dict[str, str]:
    return {"authorization": f"Bearer {token(principal)}"}


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("posts")
    with Replica(folder, HTTP | tokens(folder, PRINCIPALS) | {"limits": {"message_bytes": MOST_BYTES}}) as server:
        yield server


def test_a_post_needs_write_and_commit(guarded):
    table = PostedTable(guarded)
    for headers in {}, bearer("unknown"):
        assert table.refusal(401, ROW, headers=headers)["reason"] == "UNAUTHENTICATED"
    for principal in "writer", "committer", "elsewhere":
        assert table.refusal(403, ROW, headers=bearer(principal))["reason"] == "NOT_PERMITTED"
    assert not table.exists()

    table.post(ROW, headers=bearer("both"))

    assert table.ids() == [1]


@pytest.mark.parametrize(
    "browser", [{"origin": "https://example.com"}, {"origin": "null"}, {"sec-fetch-site": "cross-site"}]
)
def test_a_web_page_cannot_post(guarded, browser):
    table = PostedTable(guarded)
    assert "web page" in table.refusal(403, ROW, headers=bearer("both") | browser)["message"]
    assert not table.exists()


def test_with_no_authentication_only_localhost_may_post(tmp_path):
    with Replica(tmp_path, HTTP) as server:
        table = PostedTable(server)
        assert "localhost" in table.refusal(403, ROW, headers={"host": "example.com"})["message"]
        assert not table.exists()


def test_a_body_has_a_limit_before_and_after_decompression(guarded):
    table = PostedTable(guarded)
    largest = b'{"id": 1}'.ljust(MOST_BYTES)
    gzipped = bearer("both") | {"content-encoding": "gzip"}

    assert table.refusal(413, largest + b" ", headers=bearer("both"))["reason"] == "LIMIT_EXCEEDED"
    assert "decompressed" in table.refusal(413, gzip.compress(largest + b" "), headers=gzipped)["message"]
    table.post(largest, headers=bearer("both"))

    assert table.ids() == [1]
