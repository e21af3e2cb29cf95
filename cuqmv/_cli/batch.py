"""`cuqmv generate --prompts`. Each text goes to stdout as a line of JSON when it ends."""

import json
import time
from contextlib import closing
from itertools import islice
from typing import Any

import cuqmv
from cuqmv._cli.flags import Flags
from cuqmv._cli.prompts import Prompt, encode, read_prompts
from cuqmv._cli.reply import Reading
from cuqmv._cli.terminal import Bars, complain, note
from cuqmv._cli.thinking import as_message

SEQUENCES = 16
_TOKENS_BETWEEN_LOOKS = 8  # Looking for stop strings after each token would hold up the GPU.


def run(flags: Flags, sampling: dict[str, Any]) -> None:
    flags.refuse(["draft", "speculate"], "with --prompts, since a batch does not speculate")
    if not (prompts := read_prompts(flags.prompts)):
        raise ValueError(f"{flags.prompts!r} has no prompt")
    with closing(Bars()) as bars:
        model = flags.load(bars, SEQUENCES if flags.sequences is None else flags.sequences)
        if flags.chat:
            flags.check_template(model)
        texts = []
        for index, prompt in enumerate(prompts):
            bars("Encoding", index, len(prompts))
            try:
                texts.append(_Text(model, flags, index, prompt))
            except (cuqmv.CheckpointError, RuntimeError):  # The fault is the model's.
                raise
            except (ValueError, TypeError) as error:
                complain(f"prompt {index}: {error}")
                bars.print(json.dumps({"index": index} | prompt | {"error": str(error)}))
        bars("Encoding", len(prompts), len(prompts))
        start = time.perf_counter()
        _write(model, texts, sampling | {"max_tokens": flags.max_tokens}, bars)
    count, seconds = sum(len(text.tokens) for text in texts), time.perf_counter() - start
    note(f"{len(texts)} texts, {count} tokens on {model.device}, {count / seconds:.1f} tokens/s")
    if failed := len(prompts) - len(texts):
        raise ValueError(f"{failed} of the {len(prompts)} prompts failed")


def _write(
    model: "cuqmv.models.Model", texts: list["_Text"], options: dict[str, Any], bars: Bars
) -> None:
    options["seed"] = [text.prompt.get("seed", options.get("seed", 0)) for text in texts]
    batch = model.generate_many([text.ids for text in texts], **options)
    done = 0

    def print_ended() -> None:
        nonlocal done
        for index in sorted(islice(reversed(batch.reasons), len(batch.reasons) - done)):
            bars.print(json.dumps(texts[index].result(batch.reasons[index])))
            bars("Generating", done := done + 1, len(texts))

    bars("Generating", done, len(texts))
    try:
        for index, token in batch:
            if texts[index].add(token):
                batch.end(index)
            print_ended()
    except MemoryError:
        print_ended()
        raise
    print_ended()


class _Text:
    def __init__(self, model: "cuqmv.models.Model", flags: Flags, index: int, prompt: Prompt):
        self._model, self._flags, self._index = model, flags, index
        self.prompt, self.ids = prompt, encode(model, flags, prompt)
        self.tokens: list[int] = []

    def add(self, token: int) -> bool:
        """Gives whether a stop string has been found."""
        self.tokens.append(token)
        if not (stop := self._flags.stop) or len(self.tokens) % _TOKENS_BETWEEN_LOOKS:
            return False
        # A token has a byte or more, and two stop strings may overlap.
        reach = _TOKENS_BETWEEN_LOOKS + 2 * max(len(word.encode()) for word in stop)
        latest = iter([*self.tokens[-reach:], token])  # A stream that stops leaves the last.
        list(self._model.tokenizer.stream(latest, stop, continues=True))
        return next(latest, None) is not None and self._read()[0].is_stopped

    def result(self, reason: str) -> dict[str, Any]:
        reading, message = self._read()
        result = {"index": self._index} | self.prompt | {"text": message["content"]}
        if "reasoning_content" in message:
            result["thinking"] = message["reasoning_content"]
        return result | {
            "tokens": reading.count,
            "reason": "stop" if reading.is_stopped else reason,
        }

    def _read(self) -> tuple[Reading, dict[str, str]]:
        is_chat = self._flags.chat or "messages" in self.prompt
        reading = Reading(self._model, self.ids, self._flags.stop, is_chat)
        return reading, as_message([*reading.pieces(self.tokens)])
