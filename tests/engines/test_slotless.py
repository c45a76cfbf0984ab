"""Routes without a slot, on vLLM's and SGLang's own servers."""

import json

import openai
import pytest

MESSAGES = [{"role": "user", "content": "Name a colour."}]


async def test_tokens_are_counted_as_they_are_directly(fleet):
    asks = {
        "/tokenize": {"messages": MESSAGES},
        "/detokenize": {"tokens": [100, 200]},
        "/v1/messages/count_tokens": {"messages": MESSAGES},
    }
    async with fleet.gateway() as gateway:
        for path, fields in asks.items():
            body = {"model": fleet.model, **fields}
            through = await gateway.ask(body, path)
            async with gateway.session.post(fleet.urls[0] + path, json=body) as direct:
                assert through.status == 200
                assert json.loads(through.content_bytes) == await direct.json()


async def test_its_owner_fetches_a_stored_response(fleet, tmp_path):
    keys = tmp_path / "principals.toml"
    keys.write_text('[principals.ann]\nkeys = ["sk-ann"]\n[principals.bob]\nkeys = ["sk-bob"]')
    async with (
        fleet.gateway(principals_file=keys) as gateway,
        openai.AsyncOpenAI(base_url=gateway.url + "/v1", api_key="sk-ann") as ann,
    ):
        made = await ann.responses.create(model=fleet.model, input="Hello", max_output_tokens=16)
        assert (await ann.responses.retrieve(made.id)).output_text == made.output_text
        with pytest.raises(openai.NotFoundError, match="You have no response"):
            await ann.with_options(api_key="sk-bob").responses.retrieve(made.id)
        with pytest.raises(openai.APIStatusError) as caught:
            await ann.responses.delete(made.id)
    assert caught.value.status_code == 405
