"""The tokens at which llama.cpp stops. It knows many by their text, whatever the settings list."""

from bnnjax.compat.gguf._container import Header

_TEXTS = """
    </s> <EOT> _<EOT> [EOS] [EOT] [e~[ <end_of_turn> <end_of_utterance> <eos> <turn|> <|call|>
    <|calls|> <|end|> <|end_of_text|> <|endoftext|> <|eom_id|> <|eot|> <|eot_id|> <|flush|>
    <|ifm|im_end|> <|im_end|> <|return|> <|tool_response> <\uff5cend\u2581of\u2581sentence\uff5c>
""".split()  # noqa: SIM905
# Each setting that names an end token, and the texts that stand in if a file lacks it.
_SETTINGS = {
    "eos": (),
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_SENTENCEPIECE_END = 2


def of(header: Header) -> tuple[int, ...]:
    stand_ins = [text for texts in _SETTINGS.values() for text in texts]
    found = header.indices("tokenizer.ggml.tokens", _TEXTS + stand_ins)
    # In these two kinds of vocabulary, the texts mean something else.
    calls, has_more = {"<|call|>", "<|calls|>"} & {*found}, {"<|return|>", "<|flush|>"} & {*found}
    if calls and has_more:
        found.pop("<|end|>", None)
    if "<|tool_response>" in found:
        found.pop("</s>", None)

    listed: list[int] = []
    is_sentencepiece = "llama" in header.values("tokenizer.ggml.model").values()
    for name, texts in _SETTINGS.items():
        default = [found[text] for text in texts if text in found]
        if name == "eos" and is_sentencepiece:
            default = [_SENTENCEPIECE_END]
        listed += header.values(f"tokenizer.ggml.{name}_token_id").values() or default[:1]
    return tuple(dict.fromkeys([*listed, *(found[text] for text in found if text in _TEXTS)]))
