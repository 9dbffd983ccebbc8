"""Who may ask the server, and for what."""

import socket

import pytest
from starlette.testclient import TestClient

from caption_assets.web.server import build_app

OWN = "http://127.0.0.1:3001"


@pytest.fixture(scope="module")
def client(reader):
    return TestClient(build_app(reader), base_url=OWN)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"origin": OWN, "sec-fetch-site": "same-origin"}, 200),
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, 200),
        ({"host": "other.test:3001"}, 403),
        ({"host": "localhost.other.test"}, 403),
        ({"origin": "http://other.test"}, 403),
        ({"origin": "http://127.0.0.1:3000"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "same-site"}, 403),
    ],
)
def test_only_its_own_page_is_answered(client, ids, headers, status):
    assert client.post("/api/find", json={}, headers=headers).status_code == status
    assert client.get(f"/picture/{ids['cat']}", headers=headers).status_code == status


def test_a_link_may_lead_to_the_page_which_may_load_only_its_own_files(client):
    reply = client.get("/", headers={"sec-fetch-site": "cross-site"})
    assert reply.status_code == 200
    policy = reply.headers["content-security-policy"]
    assert policy.startswith("default-src 'none'; script-src 'self';")
    assert "unsafe" not in policy


def test_nothing_but_pictures_by_id_and_the_pages_files_is_served(client, ids):
    pictures = ["pets%2Fcat.jpg", "..%2Fcaptions.toml", "0" * 32, ids["torn"], ids["cat"][:16]]
    others = ["/static/..%2Fserver.py", "/static/report.js", "/captions.duckdb"]
    for path in [*(f"/picture/{each}" for each in pictures), *others]:
        assert client.get(path).status_code == 404, path
    assert client.post("/api/close", json={}).status_code == 404
    assert client.get("/api/save").status_code == 405


def test_a_wrong_request_gets_its_cause(client, ids):
    def error(name, **request):
        reply = client.post(f"/api/{name}", **request)
        return reply.status_code, *reply.json()["error"].values()

    as_json = {"content-type": "application/json"}
    assert error("find", content="{}", headers={"content-type": "text/plain"})[0] == 415
    assert error("find", content="[1", headers=as_json)[0] == 400
    assert error("draft", json={"text": "a" * 3_000_000})[0] == 413
    assert error("find", json={"view": {"colour": "red"}})[2].startswith("view.colour")
    assert error("find", json={"view": {"where": "nope"}})[:2] == (400, "BadCondition")
    stale = {"image_id": ids["cat"], "caption": "Mine.", "based_on": "old"}
    assert error("save", json=stale)[:2] == (409, "Conflict")


def test_a_port_in_use_is_a_wrong_call(folder, cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = cli("review", "--port", taken.getsockname()[1], code=2)
    assert "is in use. Choose another with --port" in ran.err
