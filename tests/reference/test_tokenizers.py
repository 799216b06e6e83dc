"""Our ids and texts equal those of Python's tokenizers, for real models and each family's style of tokenizer."""

import json
import os
import random
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer

REPOSITORY = Path(__file__).parents[2]
PROSE = (REPOSITORY / "resources/sample_text.txt").read_text(encoding="utf-8")
KOREAN = "가지치기는 모델의 가중치 절반을 0으로 만든다. 정확도는 2024년 기준 97.5%였다!\n뷁 똠방각하 ㅋㅋㅋ 漢字와 かな"
EMOJI = "ok 👍🏽 👩‍👩‍👧‍👦🇰🇷 1️⃣ ❤️‍🔥!! café cafe\u0301 Å \u212b ½ Ⅷ x² ٣٤٥ naïve ſ IT'S we'LL 'ſ don’t ▁mark"
WHITESPACE = (
    "  a  b\t\tc \n\n\n d\r\n\r\ne\u00a0\u00a0f\u3000g \u180e h \x85 \x1c i\u2028j\u200bk\x00\x0b\ufeff  12 \n 3  "
)
SPECIALS = "<s>a <s> b</s></s>c <|endoftext|> <|im_start|>user\n<pad> <unk> x  <left>  <right>  y word words <|end|>"
LLAMA_3_SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_SPLIT_PATTERN = LLAMA_3_SPLIT_PATTERN.replace("{1,3}", "")
QWEN_3_5_SPLIT_PATTERN = QWEN_SPLIT_PATTERN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
UPPERCASE, LOWERCASE = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT_OSS_SPLIT_PATTERN = (
    "".join(
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
        for word in [f"{UPPERCASE}*{LOWERCASE}+", f"{UPPERCASE}+{LOWERCASE}*"]
    )
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BLOOM_SPLIT_PATTERN = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"


def make_edge_case_texts():
    code = Path(__file__).read_text(encoding="utf-8") + (REPOSITORY / "core/tokenizer/bpe.cpp").read_text(
        encoding="utf-8"
    )
    samples = [KOREAN, unicodedata.normalize("NFD", KOREAN), EMOJI, WHITESPACE, SPECIALS]
    fragments = [*"".join(samples), *SPECIALS.split(), *PROSE.split()[:100], *[" "] * 50]
    shuffled = ["".join(random.Random(seed).choices(fragments, k=200)) for seed in range(30)]
    long_texts = [" " * 20_000 + "a", "".join(samples) * 200]
    return ["", " ", "a", PROSE, code, *samples, *shuffled, *long_texts]


@pytest.fixture(params=["edge_cases", "wikitext"])
def texts(request):
    if request.param == "edge_cases":
        return make_edge_case_texts()
    if "ESPALIER_TEST_DATA" not in os.environ:
        pytest.skip("ESPALIER_TEST_DATA is not set")
    return [Path(os.environ["ESPALIER_TEST_DATA"], "text/wiki.test.joined.txt").read_text(encoding="utf-8")]


def assert_same(ours, theirs, text):
    # Compare a short slice from the first difference, because pytest takes minutes to describe long lists.
    start = len(os.path.commonprefix([ours, theirs]))
    assert ours[start : start + 10] == theirs[start : start + 10], f"at {start} of {text[:60]!r}"


def assert_same_tokens(directory, texts, temp_directory, reference):
    files = [temp_directory / f"text-{index}" for index in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_bytes(text.encode())
    program = Path(os.environ["ESPALIER_BIN"], "print-tokens")
    lines = subprocess.check_output([program, directory, *files], text=True).splitlines()
    for text, actual_ids, actual_texts in zip(texts, lines[::2], lines[1::2], strict=True):
        ids = reference.encode(text).ids
        assert_same([int(word) for word in actual_ids.split()], ids, text)
        assert_same("".join(json.loads(actual_texts)), reference.decode(ids, skip_special_tokens=False), text)


def assert_matches_tokenizer_json(directory, texts, temp_directory):
    assert_same_tokens(directory, texts, temp_directory, Tokenizer.from_file(str(directory / "tokenizer.json")))


def download_tokenizer(model):
    return Path(snapshot_download(model, allow_patterns=["tokenizer*.json", "vocab.json", "merges.txt"]))


def train_bpe(pre_tokenizer, alphabet):
    """A vocabulary and its merges."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([*PROSE.splitlines(), *[KOREAN[:30], WHITESPACE, "1234 2000"] * 5], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def make_sentencepiece_tokenizer(*, normalizer=None, pre_tokenizer=None, byte_fallback=True, merges_cross_words=False):
    vocabulary, merges = train_bpe(pre_tokenizers.Metaspace(split=not merges_cross_words), [])
    for token in ["<unk>", "<s>", "</s>", "▁▁", "▁▁▁▁", *(f"<0x{byte:02X}>" for byte in range(256))]:
        vocabulary.setdefault(token, len(vocabulary))
    merges += [("▁", "▁"), ("▁▁", "▁▁")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=byte_fallback))
    tokenizer.normalizer = normalizer
    # Llama's decoder, less its last step, which strips the first space.
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.add_special_tokens(["<unk>", "<s>", AddedToken("</s>", normalized=True)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", vocabulary["<s>"])])
    return tokenizer


def make_llama_2_tokenizer(**options):
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return make_sentencepiece_tokenizer(normalizer=normalizer, **options)


def make_mistral_tokenizer(scheme, *, split=False):
    return make_sentencepiece_tokenizer(pre_tokenizer=pre_tokenizers.Metaspace(prepend_scheme=scheme, split=split))


def make_byte_level_tokenizer(split, *, ignore_merges=False):
    pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
    vocabulary, merges = train_bpe(pre_tokenizer, pre_tokenizers.ByteLevel.alphabet())
    # Without its last merges, some whole words can be reached only through ignore_merges.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges[:-500], ignore_merges=ignore_merges))
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|end|>"])
    return tokenizer


def make_llama_3_tokenizer():
    tokenizer = make_byte_level_tokenizer(
        pre_tokenizers.Split(Regex(LLAMA_3_SPLIT_PATTERN), "isolated"), ignore_merges=True
    )
    frame = [(token, tokenizer.token_to_id(token)) for token in ["<|im_start|>", "<|end|>"]]
    template = processors.TemplateProcessing("<|im_start|> $A <|end|>", special_tokens=frame)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    return tokenizer


def make_qwen_tokenizer():
    tokenizer = make_byte_level_tokenizer(pre_tokenizers.Split(Regex(QWEN_SPLIT_PATTERN), "isolated"))
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def add_flagged_tokens(tokenizer):
    flagged = [AddedToken("<left>", lstrip=True), AddedToken("<right>", rstrip=True, normalized=False)]
    # Not a Latin letter, which the reference's byte-level decoder would take for one byte.
    decomposed = AddedToken(unicodedata.normalize("NFD", "가지"))
    tokenizer.add_tokens([*flagged, AddedToken("word", single_word=True), decomposed, "<|im"])
    return tokenizer


STYLES = {
    "llama-2": make_llama_2_tokenizer,
    "llama-2-merges-across-words": lambda: make_llama_2_tokenizer(merges_cross_words=True),
    "llama-2-unknown-token": lambda: make_llama_2_tokenizer(byte_fallback=False),
    "mistral-first": lambda: make_mistral_tokenizer("first"),
    "mistral-always": lambda: make_mistral_tokenizer("always"),
    "mistral-never": lambda: make_mistral_tokenizer("never"),
    "mistral-split": lambda: make_mistral_tokenizer("first", split=True),
    "mistral-added-tokens": lambda: add_flagged_tokens(make_mistral_tokenizer("first")),
    "llama-3": make_llama_3_tokenizer,
    "qwen": make_qwen_tokenizer,
    "qwen-added-tokens": lambda: add_flagged_tokens(make_qwen_tokenizer()),
    "qwen3.5": lambda: make_byte_level_tokenizer(pre_tokenizers.Split(Regex(QWEN_3_5_SPLIT_PATTERN), "isolated")),
    "gpt-oss": lambda: make_byte_level_tokenizer(pre_tokenizers.Split(Regex(GPT_OSS_SPLIT_PATTERN), "isolated")),
    "bloom": lambda: make_byte_level_tokenizer(pre_tokenizers.Split(Regex(BLOOM_SPLIT_PATTERN), "isolated")),
    "gemma": lambda: make_sentencepiece_tokenizer(
        normalizer=normalizers.Replace(" ", "▁"), pre_tokenizer=pre_tokenizers.Split(" ", "merged_with_previous")
    ),
    "merging-split": lambda: make_byte_level_tokenizer(pre_tokenizers.Split(" ", "merged_with_previous")),
    "inverted-split": lambda: make_byte_level_tokenizer(
        pre_tokenizers.Split(Regex(r" ?\p{L}+|\S"), "removed", invert=True)
    ),
}


def make_special_token(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": True, "single_word": False, **flags}


OPT_TOKENS = {
    "bos_token": make_special_token("</s>"),
    "eos_token": make_special_token("</s>"),
    "pad_token": make_special_token("<pad>", lstrip=True),
}
QWEN_TOKENS = {"50259": make_special_token("<|im_start|>", normalized=False, special=True)}
TOKENIZER_CONFIG_FILES = {
    "gpt2": {"config.json": {"model_type": "gpt2"}},
    "gpt2-prefix-space": {"config.json": {"model_type": "gpt2"}, "tokenizer_config.json": {"add_prefix_space": True}},
    "opt": {
        "config.json": {"model_type": "opt"},
        "tokenizer_config.json": {"add_bos_token": True, "unk_token": "</s>"},
        "special_tokens_map.json": OPT_TOKENS,
        "added_tokens.json": {"<left>": 50259},
    },
    "qwen": {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": QWEN_TOKENS}},
    "qwen-by-model-type": {"config.json": {"model_type": "qwen3"}},
}


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "distilbert/distilgpt2"])
def test_real_model(model, texts, tmp_path):
    assert_matches_tokenizer_json(download_tokenizer(model), texts, tmp_path)


@pytest.mark.parametrize("style", STYLES)
def test_tokenizer_json(style, texts, tmp_path):
    STYLES[style]().save(str(tmp_path / "tokenizer.json"))
    assert_matches_tokenizer_json(tmp_path, texts, tmp_path)


@pytest.mark.parametrize("style", TOKENIZER_CONFIG_FILES)
def test_vocabulary_with_merges(style, texts, tmp_path):
    gpt2 = download_tokenizer("openai-community/gpt2")
    shutil.copy(gpt2 / "merges.txt", tmp_path)
    vocabulary = json.loads((gpt2 / "vocab.json").read_bytes()) | {"</s>": 50257, "<pad>": 50258}
    for name, contents in {"vocab.json": vocabulary, **TOKENIZER_CONFIG_FILES[style]}.items():
        (tmp_path / name).write_text(json.dumps(contents))
    assert_same_tokens(tmp_path, texts, tmp_path, AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer)
