"""The flags of `cuqmv generate` and `cuqmv chat`, as arguments of cuqmv.models.

A flag that was not given is None. A flag that can have no effect is an error.
"""

import warnings
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import cuqmv
from cuqmv._cli.terminal import Bars

Message = dict[str, Any]
TEMPLATE_FLAGS = "system", "think", "effort"
_DRAWING = "top_k", "top_p", "min_p", "seed"
_SAMPLING = "temperature", *_DRAWING, "repetition_penalty", "presence_penalty"


def add_flags(command: ArgumentParser, formats: Collection[str], max_tokens: str) -> None:
    add = command.add_argument_group("the model").add_argument
    add("--format", type=str.lower, choices=formats, metavar="F", help="quantize float matrices")
    add("--device", help="default: a GPU if there is one")
    add("--context", type=int, metavar="N", help="the most tokens (default: the trained length)")
    add("--draft", metavar="MODEL", help="a smaller model or an MTP head, which guesses tokens")
    add("--speculate", type=int, metavar="N", help="guess 0 to 3 tokens (default: while it pays)")

    add = command.add_argument_group("sampling").add_argument
    add("--temperature", type=float, metavar="T", help="0 takes the likeliest token")
    add(
        "--top-k",
        type=int,
        metavar="K",
        help="draw from the K likeliest tokens, or with 0 from all",
    )
    add("--top-p", type=float, metavar="P", help="draw from the fewest that hold this probability")
    add("--min-p", type=float, metavar="P", help="leave out those below P times the likeliest")
    add("--seed", type=int, metavar="N", help="the same seed gives the same text")
    add("--repetition-penalty", "--repeat-penalty", type=float, metavar="X", help="1 is none")
    add("--presence-penalty", type=float, metavar="X", help="0 is none")
    add("--max-tokens", type=int, metavar="N", help=f"to write (default: {max_tokens})")
    add(
        "--stop", action="append", default=[], metavar="TEXT", help="end before it; may be repeated"
    )

    add = command.add_argument_group("the chat template").add_argument
    add("--system", metavar="TEXT", help="a system message")
    add("--think", action=BooleanOptionalAction, help="think before answering, or do not")
    add("--effort", metavar="LEVEL", help="how long to think, such as low, medium or high")


class Flags(Namespace):
    def refuse(self, names: Iterable[str], reason: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None:
                flag = "no-" * (value is False) + name.replace("_", "-")
                raise ValueError(f"--{flag} has no effect {reason}")

    def check(self) -> None:
        """These checks need no model, so they come before a download."""
        if self.speculate == 0:
            self.refuse(["draft"], "with --speculate 0")
        if self.think is False:
            self.refuse(["effort"], "with --no-think")
        if self.temperature == 0:
            self.sampling({})
        if "" in self.stop:
            raise ValueError("--stop is empty, so it would end every text at once")

    def load(self, bars: Bars, sequences: int = 1) -> "cuqmv.models.Model":
        options = {name: getattr(self, name) for name in ("format", "device", "context", "draft")}
        with warnings.catch_warnings():
            if not self.draft:
                warnings.filterwarnings("error", ".* has no float matrix", UserWarning)
            try:
                return cuqmv.models.load(self.path, sequences=sequences, progress=bars, **options)
            except UserWarning:
                self.refuse(["format"], f"on {self.path!r}, which is quantized already")
                raise

    def sampling(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments of `generate`, in which the flags override the defaults."""
        given = {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}
        merged = {"temperature": 0, **defaults, **given}
        if merged["temperature"] == 0:
            self.refuse(_DRAWING, "at a temperature of 0; give --temperature above 0")
        unused = _DRAWING if merged["temperature"] == 0 else ["top_k"] * (self.top_k == 0)
        return {name: value for name, value in merged.items() if name not in unused}

    def chat_ids(self, model: "cuqmv.models.Model", messages: list[Message]) -> list[int]:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        options = {"enable_thinking": self.think, "reasoning_effort": self.effort}
        options = {name: value for name, value in options.items() if value is not None}
        return model.tokenizer.chat([*system, *messages], **options)

    def check_template(self, model: "cuqmv.models.Model") -> None:
        """A flag has an effect if another value of it changes what the template writes."""

        def render(**changes: Any) -> list[int]:
            return Flags(**vars(self) | changes).chat_ids(model, [said("Hello")])

        written = render()
        others = {"system": f"{self.system}!", "think": not self.think}
        others["effort"] = "high" if self.effort == "low" else "low"
        for name, other in others.items():
            if getattr(self, name) is not None and render(**{name: other}) == written:
                has_effort = name == "think" and render(effort="low") != render(effort="high")
                advice = "; it takes --effort low, medium or high" * has_effort
                self.refuse([name], f"on this model, whose chat template ignores it{advice}")


def said(text: str) -> Message:
    return {"role": "user", "content": text}
