"""`cuqmv generate`."""

import sys
from contextlib import closing
from typing import Any

from cuqmv._cli import batch, prompts
from cuqmv._cli.flags import TEMPLATE_FLAGS, Flags
from cuqmv._cli.reply import Reply
from cuqmv._cli.terminal import Bars

MAX_TOKENS, MAX_CHAT_TOKENS = 256, 4096


def run(**options: Any) -> None:
    (flags := Flags(**options)).check()
    if not flags.chat:
        flags.refuse(TEMPLATE_FLAGS, "without --chat")
    if flags.max_tokens is None:
        flags.max_tokens = MAX_CHAT_TOKENS if flags.chat else MAX_TOKENS
    if sum(source is not None for source in (flags.prompt, flags.file, flags.prompts)) > 1:
        raise ValueError("give only one of PROMPT, --file and --prompts")
    sampling = flags.sampling({})
    if flags.prompts is not None:
        batch.run(flags, sampling)
        return
    flags.refuse(["sequences"], "without --prompts")
    text = _read_prompt(flags)
    with closing(Bars()) as bars:
        model = flags.load(bars)
        if flags.chat:
            flags.check_template(model)
        ids = prompts.encode(model, flags, {"prompt": text})
        if Reply(model, flags, flags.chat).write(ids, sampling) == "context":
            raise ValueError(f"the context is full at {model.context} tokens; give more --context")


def _read_prompt(flags: Flags) -> str:
    if flags.prompt not in (None, "-"):
        return str(flags.prompt)
    if flags.prompt is None and flags.file is None and sys.stdin.isatty():
        raise ValueError("there is no prompt; give it as PROMPT, with --file, or through a pipe")
    # Editors and `echo` end a text with a newline that is no part of it.
    return prompts.read_text("-" if flags.file is None else flags.file).removesuffix("\n")
