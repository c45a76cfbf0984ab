import pytest
from aiohttp import web

from tests.proxy.test_routes import principals_file  # noqa: F401
from tests.support.gateways import watched_gateway
from tests.support.replica import MockReplica, chat

PAGE = "https://chat.example.com"
ALLOWED = "access-control-allow-origin"


async def open_to_all(_):
    return web.json_response({}, headers={ALLOWED: "*", "access-control-allow-credentials": "true"})


@pytest.mark.parametrize(
    ("origins", "origin", "allowed"),
    [(PAGE, PAGE, [PAGE]), (PAGE, PAGE + ".evil.test", []), ("*", PAGE, ["*"]), ("", PAGE, [])],
)
async def test_only_the_setting_says_which_pages_may_read(origins, origin, allowed):
    async with (
        MockReplica(open_to_all) as replica,
        watched_gateway(replica, cors_origins=origins) as gateway,
    ):
        headers = {"origin": origin}
        answers = [
            await gateway.ask(chat(), path, headers=headers) for path in ("/embeddings", "/")
        ]
        answers.append(await gateway.session.options(gateway.url + "/tokenize", headers=headers))
    for answer in answers:
        assert answer.headers.getall(ALLOWED, []) == allowed
        assert "access-control-allow-credentials" not in answer.headers
    assert "origin" not in replica.received[0].request.headers


async def test_a_preflight_needs_no_key(principals_file):  # noqa: F811
    asked = {"origin": PAGE, "access-control-request-headers": "authorization,x-stainless-os"}
    async with (
        MockReplica() as replica,
        watched_gateway(replica, cors_origins=PAGE, principals_file=principals_file) as gateway,
        gateway.session.options(gateway.url + "/v1/messages", headers=asked) as response,
    ):
        assert response.ok and not replica.received
    assert response.headers["access-control-allow-headers"] == "authorization,x-stainless-os"
