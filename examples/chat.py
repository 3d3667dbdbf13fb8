"""Turns a conversation into tokens, with the tokenizer and the chat template that a model has."""

import contextlib
import json
import re
import secrets
import signal
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NoReturn

import gguf
import tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerBase, TokenizersBackend
from transformers.integrations.gguf import GGUF_TOKENIZER_MAPPING, convert_gguf_tokenizer

TEMPLATE_SECONDS, MOST_CHARACTERS = 5, 2**23

Message = dict[str, str]  # a role and its content


def tokenizer_in(path: Path) -> PreTrainedTokenizerBase:
    """Of a folder or a GGUF file. `AutoTokenizer` reads the latter only with PyTorch installed."""
    with explaining(f"Cannot read the tokenizer in {path}"):
        if path.is_dir():
            return AutoTokenizer.from_pretrained(path, trust_remote_code=False)
        first = path.with_name(re.sub(r"-\d{5}(?=-of-\d{5}\.gguf$)", "-00001", path.name))
        fields = {name: field.contents() for name, field in gguf.GGUFReader(first).fields.items()}
        own = {name.removeprefix("tokenizer."): value for name, value in fields.items()}
        if "ggml.tokens" not in own:
            raise ValueError("it has none")
        settings, options = (
            {new: own[old] for old, new in GGUF_TOKENIZER_MAPPING[part].items() if old in own}
            for part in ("tokenizer", "tokenizer_config")
        )
        options.setdefault("add_bos_token", settings["tokenizer_type"] == "llama")
        for name in ("bos_token", "eos_token"):
            if f"{name}_id" in settings:
                options[name] = settings["tokens"][settings[f"{name}_id"]]
        backend, _ = convert_gguf_tokenizer(fields["general.architecture"], settings)
        return TokenizersBackend(tokenizer_object=backend, **options)


class Encoder:
    """Only the template can write a control token. A message that spells one stays text."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer, self._secret = tokenizer, secrets.token_hex(8)
        added = tokenizer.added_tokens_decoder
        controls = [token for token in added.values() if token.content.strip()]
        self._aliases = {x.content: f"<{self._secret}{n}>" for n, x in enumerate(controls)}
        self._special = [token.content for token in controls if token.special]
        # This copy knows the control tokens only by secret names, and numbers added ones anew.
        state = json.loads(tokenizer.backend_tokenizer.to_str())
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(state | {"added_tokens": []}))
        self._backend.no_truncation()
        self._ids = {}
        for number, token in added.items():
            name = self._aliases.get(token.content, token.content)
            matching = {key: getattr(token, key) for key in ("lstrip", "rstrip", "normalized")}
            self._backend.add_tokens([tokenizers.AddedToken(name, **matching)])
            self._ids[self._backend.token_to_id(name)] = number

    def __call__(self, messages: list[Message]) -> list[int]:
        text = "".join(x["content"] for x in messages)
        if has_template := bool(self._tokenizer.chat_template):
            text = self._rendered([x | {"content": self._escaped(**x)} for x in messages])
            text = re.sub(any_of(self._aliases), lambda found: self._aliases[found[0]], text)
            text = text.replace(f"[{self._secret}]", "")
        with explaining("The model's tokenizer cannot read the conversation"):
            found = self._backend.encode(text, add_special_tokens=not has_template)
        pairs = zip(found.ids, found.special_tokens_mask, strict=True)
        return [n if is_around_text else self._ids.get(n, n) for n, is_around_text in pairs]

    def _escaped(self, role: str, content: str) -> str:
        """Breaks up what spells a control token. The model's own tags, such as <think>, stay."""
        spelled = any_of(self._aliases if role == "user" else self._special)
        return re.sub(
            f"(?={spelled}).", lambda found: f"{found[0]}[{self._secret}]", content, flags=re.S
        )

    def _rendered(self, messages: list[Message]) -> str:
        def give_up(*_: object) -> NoReturn:
            raise TimeoutError(f"it did not end within {TEMPLATE_SECONDS} seconds")

        with explaining("Cannot use the model's chat template"):
            before = signal.signal(signal.SIGALRM, give_up)
            signal.setitimer(signal.ITIMER_REAL, TEMPLATE_SECONDS, 0.1)
            try:
                text = self._tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False
                )
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, before)
            if not 0 < len(text) <= MOST_CHARACTERS:
                raise ValueError(f"it gave {len(text)} characters, and not 1 to {MOST_CHARACTERS}")
            return text


def any_of(texts: Iterable[str]) -> str:
    """A pattern that prefers the longest."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


@contextlib.contextmanager
def explaining(problem: str) -> Iterator[None]:
    """A tokenizer or a template comes from a file, and its libraries may raise anything."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{problem}: {type(error).__name__}({str(error)!r:.200})") from None
