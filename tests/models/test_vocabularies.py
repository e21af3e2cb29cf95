"""A GGUF's vocabulary is read as in llama.cpp, and a folder's as in transformers."""

import itertools
import json
import os
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import cuqmv
from tests.support.vocabularies import (
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    byte_letters,
    of_files,
    of_gguf,
    of_keys,
)

tokenizers = pytest.importorskip("tokenizers")
LETTERS = dict.fromkeys(["▁", "a", "b", "▁a"], NORMAL)  # 256 to 259


def pieces(tokenizer, text):
    return [tokenizer.decode([id]) for id in tokenizer.encode(text, bos=False)]


def test_sentencepiece_joins_the_best_pair_and_of_equals_the_leftmost():
    words = LETTERS | dict.fromkeys(["ba", "ab", "bb", "b▁"], NORMAL)
    scores = [0.0] * 260 + [-2.0, -2.0, -1.0, 1.0]
    tokenizer = of_keys(words, "llama", scores=scores, add_space_prefix=False)
    assert pieces(tokenizer, "aba") == ["ab", "a"]
    assert pieces(tokenizer, "bab") == ["ba", "b"]
    assert pieces(tokenizer, "abb") == ["a", "bb"]
    assert pieces(tokenizer, "b a") == ["b ", "a"]
    assert tokenizer.encode("é") == [1, 0xC3, 0xA9]


def test_tokens_that_llama_cpp_retypes_and_strips():
    words = LETTERS | {"<|im_end|>": NORMAL, "<|user|>": CONTROL}
    assert of_keys(words, "llama").encode("<|im_end|><|user|>\na") == [1, 260, 261, 256, 10, 257]
    assert of_keys(words, "llama", name="Phi-3").encode("<|user|>\na") == [1, 261, 259]


def test_the_longest_added_token_is_cut_out_first():
    assert pieces(of_keys({"xy": USER_DEFINED, "yzz": USER_DEFINED}), "xyzz") == ["x", "yzz"]


@pytest.mark.parametrize(
    ("pre", "wanted"),
    [
        ("qwen2", ["1", "2", "a", "B", "\ufffd", "\ufffd"]),
        ("smaug-bpe", ["12", "a", "B", "\ufffd", "\ufffd"]),
        ("qwen35", ["1", "2", "a", "B\ufffd", "\ufffd"]),
        ("gpt-4o", ["12", "a", "B\ufffd", "\ufffd"]),
    ],
)
def test_splittings(pre, wanted):
    words = dict.fromkeys(["12", "BÌ"], NORMAL)  # The mark's first byte is spelled Ì.
    assert pieces(of_keys(words, pre=pre, merges=["1 2", "B Ì"]), "12aB\u0301") == wanted


def test_gemma4_takes_runs_of_line_breaks_whole():
    words = LETTERS | dict.fromkeys(["\n", "\n\n\n"], NORMAL)
    tokenizer = of_keys(words, "gemma4", merges=["▁ a"], bos_token_id=0, add_bos_token=False)
    assert tokenizer.encode("a a\n\n\né\n\n") == [0, 257, 259, 261, 0xC3, 0xA9, 260, 260]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"pre": "other"}, "pre is 'other', which is not supported"),
        ({"pre": None}, "pre is missing"),
        ({"merges": None}, "merges is missing"),
        ({"model": "rwkv"}, "model is 'rwkv', which is not supported"),
        ({"model": "llama", "scores": [0.0]}, "scores must have a number for each"),
        ({"metaspace.prepend_scheme": "first"}, "prepend_scheme is 'first'"),
    ],
)
def test_what_is_not_read_is_refused_by_name(keys, message):
    with pytest.raises(cuqmv.CheckpointError, match=message):
        of_keys({}, **keys).encode("a")


def test_decoding_loses_no_space_and_no_character():
    more = {"<c>": CONTROL, "señal": USER_DEFINED, "<x>": UNUSED, "[PAD263]": USER_DEFINED}
    tokenizer = of_keys(LETTERS | more, "llama")
    assert [*tokenizer.stream([260, 259, 260, 259, 261, 259, 262, 263, 999])] == [
        "a",
        " a",
        "señal",
        " a",
    ]
    assert tokenizer.decode(tokenizer.encode(" a<c>a", bos=False)) == " a<c>a"
    assert tokenizer.decode([259, *"\n港口".encode()[:-1]]) == "a\n港\ufffd"
    assert of_keys({"señal": USER_DEFINED}).decode([64, 256]) == "aseñal"


def test_a_stream_holds_back_no_more_than_a_character():
    tokenizer = of_keys(LETTERS, "llama")
    for data in b"\xff", "\ufffd".encode():
        ids = iter(data * 100)
        assert [*itertools.islice(tokenizer.stream(ids), 10)] == ["\ufffd"] * 10
        assert len([*ids]) == 90 * len(data)


@given(st.text("abé ", max_size=12), st.lists(st.text("abé ", min_size=1, max_size=4), max_size=3))
def test_a_stream_ends_before_the_first_stop_string(text, stop):
    tokenizer = of_keys({"ab": NORMAL, "aba": NORMAL}, merges=["a b", "ab a"])
    end = min((text.find(word) for word in stop if word in text), default=len(text))
    assert "".join(tokenizer.stream(tokenizer.encode(text), stop)) == text[:end]


def test_a_stop_string_holds_back_and_takes_no_more_than_it_must():
    tokenizer = of_keys(LETTERS | {"<s>": CONTROL}, "llama")
    ids = iter(b"a#b##c")
    assert ([*tokenizer.stream(ids, "##")], bytes(ids)) == (["a", "#b"], b"c")
    assert [*tokenizer.stream(tokenizer.encode("a<s>a", bos=False), ["<s>"])] == ["a"]
    assert "".join(tokenizer.stream(tokenizer.encode("a", bos=False), continues=True)) == " a"
    for stop, error in ([2], TypeError), (None, TypeError), (["a", ""], ValueError):
        with pytest.raises(error, match="stop"):
            tokenizer.stream([], stop)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("<|channel|>a<|message|>b<|end|><|return|>", "<|channel|>a<|message|>b<|end|>"),
        ("<|channel>a<channel|>b<turn|><|end|>", "<|channel>a<channel|>b"),
    ],
)
def test_a_folders_stream_shows_what_divides_a_reply(tmp_path, text, shown):
    made = byte_level()
    made.add_special_tokens(re.findall("<.+?>", text))
    tokenizer = of_files(tmp_path, tokenizer=made)
    assert "".join(tokenizer.stream(tokenizer.encode(text))).replace(" ", "") == shown


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe", "gemma3", "gemma4", "gptoss"])
def test_newer_models(name):
    folder = Path(os.environ.get("CUQMV_TEST_DATA", ""), "models", "newer")
    if not folder.is_dir():
        pytest.skip("CUQMV_TEST_DATA has no models/newer")
    models = json.loads((folder / "manifest.json").read_text())["models"]
    (right,) = (model for model in models if model["name"] == name)
    tokenizer = of_gguf(folder / f"{name}.gguf")
    for each in *right["texts"], right["chat"]:
        assert tokenizer.encode(each["text"], bos=False) == each["ids"]
        assert tokenizer.decode(each["ids"]) == each["text"]
    assert tokenizer.chat(right["chat"]["messages"]) == right["chat"]["ids"]


def llama2():
    """As the first converters wrote it: with a space before every stretch of text."""
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *LETTERS]
    ids = {word: id for id, word in enumerate(words)}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("▁", "a")], byte_fallback=True))
    n, d = tokenizers.normalizers, tokenizers.decoders
    made.normalizer = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
    made.decoder = d.Sequence([d.Replace("▁", " "), d.ByteFallback(), d.Fuse(), d.Strip(" ", 1)])
    made.add_special_tokens(["<unk>", "<s>", tokenizers.AddedToken("</s>", normalized=True)])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    return made


def byte_level():
    ids = {word: id for id, word in enumerate([*byte_letters(), "12", "Ġa"])}
    made = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("1", "2"), ("Ġ", "a")]))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>", "</s>"])
    return made


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
LISTED = {"260": {"content": "<x>", "special": True, "rstrip": True}, "261": {"content": "<y>"}}
OLDER = {"special_tokens_map": {"pad_token": "<y>", "bos_token": {"content": "</s>"}}}
OLDER["added_tokens"] = {"<x>": 260, "<y>": 261}


@pytest.mark.parametrize(
    ("make", "model_type", "options", "files"),
    [
        (llama2, "llama", {}, {}),
        (llama2, "llama", LLAMA, {}),
        (llama2, "llama", LLAMA | {"legacy": True}, {}),
        (llama2, "llama", LLAMA | {"legacy": False, "add_bos_token": False}, {}),
        (llama2, "llama", LLAMA | {"add_prefix_space": False}, {}),
        (llama2, "mistral", LLAMA | {"legacy": False}, {}),
        (llama2, "mixtral", LLAMA, {}),
        (llama2, "gemma3_text", {}, {}),
        (byte_level, "llama", LLAMA | {"add_bos_token": True}, {}),
        (byte_level, "llama", {"tokenizer_class": "GPT2Tokenizer"}, {}),
        (byte_level, "qwen2", {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
        (byte_level, "qwen3", {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
        (llama2, "gemma4", {"tokenizer_class": "GemmaTokenizer"}, {}),
        (llama2, "gemma4_text", {}, {}),
        (byte_level, "gpt_oss", {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
        (byte_level, "qwen3_5", {"tokenizer_class": "Qwen2Tokenizer"}, {}),
        (byte_level, "qwen3_5_text", {"tokenizer_class": "Qwen2Tokenizer"}, {}),
        (byte_level, "qwen3_5_text", {}, {}),
        (byte_level, "qwen3_5_moe", {"tokenizer_class": "TokenizersBackend"}, {}),
        (byte_level, "qwen3_moe", {"pad_token": None}, {}),
        (byte_level, "llama", {"added_tokens_decoder": LISTED, "bos_token": None}, OLDER),
        (byte_level, "llama", {"bos_token": "<s>"}, OLDER),
        (byte_level, "llama", {"additional_special_tokens": ["<y>"], "my_token": "<x>"}, {}),
        (
            byte_level,
            "llama",
            {"extra_special_tokens": {"my_token": "<y>"}, "pad_token": "<x>"},
            {},
        ),
        (byte_level, "llama", {}, {"special_tokens_map": {"additional_special_tokens": ["<y>"]}}),
    ],
)
def test_a_folder_as_in_transformers(tmp_path, make, model_type, options, files):
    transformers = pytest.importorskip("transformers")
    template = (
        "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}a{{ pad_token }}{{ my_token }}"
    )
    files = files | {"tokenizer_config": options | {"chat_template": template}}
    own = of_files(tmp_path, tokenizer=make(), config={"model_type": model_type}, **files)
    peer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    special = {id for id, token in peer.added_tokens_decoder.items() if token.special}
    for text in "a a", " a  b", "<s>a</s>a </s> a<s> a", "a<x> a <y> 12 e\u0301港", "":
        assert (ids := own.encode(text)) == peer.encode(text)
        assert own.decode(ids) == peer.decode(ids)
        assert "".join(own.stream(ids)) == peer.decode([id for id in ids if id not in special])
    messages = [{"role": "user", "content": "a b"}]
    wanted = peer.apply_chat_template(messages, tokenize=False)
    assert own.chat(messages) == peer.encode(wanted, add_special_tokens=False)


@pytest.mark.parametrize(("make", "options"), [(llama2, LLAMA), (llama2, {}), (byte_level, {})])
def test_a_folders_chat_keeps_text_as_text(tmp_path, make, options):
    made = make()
    made.add_tokens(["word"])
    config = options | {"chat_template": "<s>{{ messages[0].content }}<s>a"}
    tokenizer = of_files(tmp_path, tokenizer=made, tokenizer_config=config)
    forged, plain = ([{"role": "user", "content": f"a word <{name}> a"}] for name in "sz")
    ((s,), (z,)) = (tokenizer.encode(f"a{name}", bos=False)[-1:] for name in "sz")
    assert tokenizer.chat(forged) == [s if id == z else id for id in tokenizer.chat(plain)]


def test_a_normalizer_makes_no_token_of_a_users_text(tmp_path):
    made = byte_level()
    made.normalizer = tokenizers.normalizers.NFKC()
    made.add_tokens([tokenizers.AddedToken("<|go|>", normalized=True, special=True)])
    config = {"chat_template": "<|go|>{{ messages[0].content }}"}
    tokenizer = of_files(tmp_path, tokenizer=made, tokenizer_config=config)
    assert tokenizer.encode("\uff1c|go|\uff1e") == [260]
    assert tokenizer.chat([{"role": "user", "content": "\uff1c|go|\uff1e"}]).count(260) == 1
