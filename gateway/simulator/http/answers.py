"""An answer in each route's format, whole or as server-sent events."""

import time
from dataclasses import dataclass, field
from typing import Any, ClassVar
from uuid import uuid4

import orjson

from gateway.simulator.job import Job

Json = dict[str, Any]

_WORDS = [" the", " cat", " sat", " and", " saw", " one", " red", " fox", " run", " off"]
_DONE = b"data: [DONE]\n\n"


def _word(position: int) -> str:
    return _WORDS[position % len(_WORDS)]


def _text(tokens: int) -> str:
    return "".join(map(_word, range(tokens)))


def _data(event: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(event)


def _named(name: str, **event: object) -> bytes:
    return b"event: %b\n%b" % (name.encode(), _data({"type": name, **event}))


@dataclass
class Answer:
    model: str
    jobs: list[Job]
    choices: int
    include_usage: bool
    id: str = field(default_factory=lambda: uuid4().hex[:16])
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def prompt_tokens(self) -> int:
        return sum(job.prompt_tokens for job in self.jobs[:: self.choices])

    @property
    def cached_tokens(self) -> int:
        return sum(job.cached_tokens for job in self.jobs[:: self.choices])

    @property
    def output_tokens(self) -> int:
        return sum(job.generated for job in self.jobs)

    def whole(self) -> object:
        raise NotImplementedError

    def opening(self) -> bytes:
        """Goes out with the first token."""
        return b""

    def token(self, index: int, position: int) -> bytes:
        return b""

    def closing(self) -> bytes:
        return _DONE

    def _finish_reason(self, index: int, position: int) -> str | None:
        job = self.jobs[index]
        return job.finish_reason if position + 1 == job.stop_at else None


class Completion(Answer):
    id_prefix: ClassVar = "cmpl"
    whole_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._message(_text(job.generated)), job.finish_reason)
            for index, job in enumerate(self.jobs)
        ]
        return self._envelope(self.whole_object, choices) | {"usage": self._usage()}

    def token(self, index: int, position: int) -> bytes:
        return self._chunk(
            index, self._delta(_word(position)), self._finish_reason(index, position)
        )

    def closing(self) -> bytes:
        usage = _data(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
        return usage + _DONE if self.include_usage else _DONE

    def _message(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str) -> Json:
        return {"text": text}

    def _chunk(self, index: int, content: Json, finish_reason: str | None) -> bytes:
        choice = self._choice(index, content, finish_reason)
        return _data(self._envelope(self.chunk_object, [choice]))

    def _choice(self, index: int, content: Json, finish_reason: str | None) -> Json:
        return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.id}",
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "completion_tokens": self.output_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


class Chat(Completion):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        role = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self._chunk(index, role, None) for index in range(len(self.jobs)))

    def _message(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> Json:
        return {"delta": {"content": text}}


class Response(Answer):
    def whole(self) -> Json:
        return self._response("completed", [self._item("completed", [self._part()])]) | {
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            }
        }

    def opening(self) -> bytes:
        return (
            _named("response.created", response=self._response("in_progress", []))
            + _named(
                "response.output_item.added", output_index=0, item=self._item("in_progress", [])
            )
            + self._of_part("response.content_part.added", part=self._part() | {"text": ""})
        )

    def token(self, index: int, position: int) -> bytes:
        return self._of_part("response.output_text.delta", delta=_word(position))

    def closing(self) -> bytes:
        whole, part = self.whole(), self._part()
        return (
            self._of_part("response.output_text.done", text=part["text"])
            + self._of_part("response.content_part.done", part=part)
            + _named("response.output_item.done", output_index=0, item=whole["output"][0])
            + _named("response.completed", response=whole)
        )

    def _of_part(self, name: str, **event: object) -> bytes:
        return _named(name, item_id=f"msg_{self.id}", output_index=0, content_index=0, **event)

    def _part(self) -> Json:
        return {"type": "output_text", "text": _text(self.output_tokens), "annotations": []}

    def _item(self, status: str, parts: list[Json]) -> Json:
        item = {"id": f"msg_{self.id}", "type": "message", "role": "assistant"}
        return {**item, "status": status, "content": parts}

    def _response(self, status: str, output: list[Json]) -> Json:
        response = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created}
        return {**response, "model": self.model, "status": status, "output": output}


class Message(Answer):
    def whole(self) -> Json:
        content = [{"type": "text", "text": _text(self.output_tokens)}]
        return self._message(content, self.output_tokens) | self._stop()

    def opening(self) -> bytes:
        return _named("message_start", message=self._message([], 0)) + _named(
            "content_block_start", index=0, content_block={"type": "text", "text": ""}
        )

    def token(self, index: int, position: int) -> bytes:
        delta = {"type": "text_delta", "text": _word(position)}
        return _named("content_block_delta", index=0, delta=delta)

    def closing(self) -> bytes:
        return (
            _named("content_block_stop", index=0)
            + _named("message_delta", delta=self._stop(), usage=self.whole()["usage"])
            + _named("message_stop")
        )

    def _message(self, content: list[Json], output_tokens: int) -> Json:
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "usage": {"input_tokens": self.prompt_tokens, "output_tokens": output_tokens},
        }

    def _stop(self) -> Json:
        cut_short = self.jobs[0].finish_reason == "length"
        return {"stop_reason": "max_tokens" if cut_short else "end_turn"}


class Generation(Answer):
    """SGLang's own format, in which each event repeats all the text so far."""

    def whole(self) -> Json | list[Json]:
        results = [self._so_far(index, job.generated) for index, job in enumerate(self.jobs)]
        return results if len(results) > 1 else results[0]

    def token(self, index: int, position: int) -> bytes:
        return _data(self._so_far(index, position + 1))

    def _so_far(self, index: int, tokens: int) -> Json:
        job, reason = self.jobs[index], self._finish_reason(index, tokens - 1)
        meta_info = {
            "id": f"{self.id}-{index}",
            "finish_reason": reason and {"type": reason},
            "prompt_tokens": job.prompt_tokens,
            "completion_tokens": tokens,
            "cached_tokens": job.cached_tokens,
        }
        return {"text": _text(tokens), "index": index, "meta_info": meta_info}


class Embeddings(Answer):
    def whole(self) -> Json:
        return {
            "object": "list",
            "model": self.model,
            "data": [
                {"object": "embedding", "index": index, "embedding": [0.5, -0.5, 0.5, -0.5]}
                for index in range(len(self.jobs))
            ],
            "usage": {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens},
        }
