"""Runs in the clients' own environment: `other_clients.py CLIENT URL KEY MODEL` prints a result."""

import json
import sys

QUESTION = "Name a colour."
DOCUMENTS = ["Red is a colour.", "Paris is a city.", "Two is a number."]


def cohere(url, key, model):
    from cohere import Client, ClientV2

    answers = [
        client(key, base_url=url).rerank(model=model, query=QUESTION, documents=DOCUMENTS, top_n=2)
        for client in (Client, ClientV2)
    ]
    return [[(each.index, each.relevance_score) for each in answer.results] for answer in answers]


def langchain(url, key, model):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.messages import HumanMessage
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    common = {"model": model, "api_key": key, "max_tokens": 8, "temperature": 0}
    claude = ChatAnthropic(base_url=url, **common)
    chats = ChatOpenAI(base_url=url + "/v1", **common), claude
    # By default it would send the token ids of OpenAI's own models.
    embeddings = OpenAIEmbeddings(
        model=model, api_key=key, base_url=url + "/v1", check_embedding_ctx_length=False
    )
    question = [HumanMessage(QUESTION)]
    return {
        "whole": [chat.invoke(question).text for chat in chats],
        "streamed": ["".join(chunk.text for chunk in chat.stream(question)) for chat in chats],
        "tokens": claude.get_num_tokens_from_messages(question),
        "vectors": len(embeddings.embed_documents(DOCUMENTS)),
    }


if __name__ == "__main__":
    client, *arguments = sys.argv[1:]
    print(json.dumps({"cohere": cohere, "langchain": langchain}[client](*arguments)))
