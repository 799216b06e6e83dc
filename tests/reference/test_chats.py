"""Calibration data has the ids that transformers gives it: chats in any layout, tables, and generated chats."""

import json
import re

import h5py
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from huggingface_hub import snapshot_download
from tokenizers import processors
from transformers import AutoTokenizer

from exported_runs import get_rejection_message
from programs import TEXT, compress
from tiny_models import save_model

CHATS = [
    [("user", " Is 2:4 faster? "), ("assistant", " On a GPU.\n")],
    [("system", "Be brief."), ("user", "왜?"), ("assistant", "<think>\nHm.\n</think>\n\nCores."), ("user", "And 4:8?")],
    [("system", " Think. "), ("user", "Why?"), ("assistant", "<think>\nWell.\n</think>\n\nBecause.")],
]
MESSAGES = [[{"role": role, "content": content} for role, content in chat] for chat in CHATS]

# Model-written, after the behaviour and the variable names of each family's published template.
SPLIT_OFF_SYSTEM = (
    "{% if messages[0].role == 'system' %}{% set system_message = messages[0].content %}"
    "{% set messages = messages[1:] %}{% endif %}"
)
LLAMA_TURNS = (
    r"{% for m in messages %}{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content|trim }}"
    "<|eot_id|>{% endfor %}"
)
TEMPLATES = {
    "qwen2": (
        r"{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou are Qwen.<|im_end|>\n' }}{% endif %}"
        r"{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    ),
    "quoting": (
        r"{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou\'re \"Al\".<|im_end|>\n' }}{% endif %}"
        r"{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    ),
    "qwen3": (
        "{% set ns = namespace(last_query_index=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last_query_index = loop.index0 %}{% endif %}"
        r"{% endfor %}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% set parts = m.content.split('</think>') %}{% if loop.index0 > ns.last_query_index %}"
        r"{{ '<think>\n' + (parts[0].split('<think>')[-1].strip('\n') if parts[1:] else '') + '\n</think>\n\n' }}"
        r"{% endif %}{{ parts[-1].lstrip('\n') + '<|im_end|>\n' }}{% endfor %}"
    ),
    "llama-3": "{{ bos_token }}" + LLAMA_TURNS,
    "llama-3.1": (
        '{% set date_string = "26 Jul 2024" %}{{ bos_token }}'
        + SPLIT_OFF_SYSTEM
        + r'{{ "<|start_header_id|>system<|end_header_id|>\n\n" + "Cutting Knowledge Date: December 2023\n" }}'
        + r'{{ "Today Date: " + date_string + "\n\n" + system_message|default("")|trim }}<|eot_id|>'
        + LLAMA_TURNS
    ),
    "mistral-0.2": (
        SPLIT_OFF_SYSTEM + "{{ bos_token }}{% for message in messages %}"
        "{% if message.role == 'assistant' %}{{ ' ' + message['content'] + eos_token }}"
        "{% elif loop.first and system_message is defined %}"
        r"{{ ' [INST] ' + system_message + '\n\n' + message['content'] + ' [/INST]' }}"
        "{% else %}{{ ' [INST] ' + message['content'] + ' [/INST]' }}{% endif %}{% endfor %}"
    ),
    "mistral-0.3": (
        SPLIT_OFF_SYSTEM + "{{ bos_token }}{% for message in messages %}"
        '{% if message.role == "assistant" %}{{ " " + message["content"]|trim + eos_token }}'
        "{% elif loop.last and system_message is defined %}"
        r'{{ "[INST] " + system_message + "\n\n" + message["content"] + "[/INST]" }}'
        '{% else %}{{ "[INST] " + message["content"] + "[/INST]" }}{% endif %}{% endfor %}'
    ),
}
MARKERS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "[INST]", "[/INST]"]


def get_calibration_tokens(model, *options):
    project = model.parent / "study.h5"
    run = compress(model, project, "--method", "wanda", "--eval-count", 0, *options)["run"]
    with h5py.File(project) as project_file:
        return project_file["runs"][run]["calibration_tokens"][:].tolist()


def assert_file_has_ids(model, file, expected):
    assert get_calibration_tokens(model, "--calibration", file, "--samples", 1, "--length", len(expected)) == [expected]


def assert_records_have_ids(model, records, expected):
    (file := model.parent / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert_file_has_ids(model, file, expected)


def assert_same_ids(model, tokenizer):
    expected = [id for chat in MESSAGES for id in tokenizer.apply_chat_template(chat, return_dict=False)]
    assert_records_have_ids(model, [{"messages": chat} for chat in MESSAGES], expected)


def save_chat_model(model, template, **changes):
    save_model("llama-2", model, vocab_size=272, max_position_embeddings=1024, **changes)
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"bos_token": "<s>", "pad_token": "<pad>"})
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    # As Llama's does, this tokenizer adds a start token of its own to plain text.
    start = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=start)
    tokenizer.chat_template = template
    (model / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(model)
    return tokenizer


@pytest.mark.parametrize("family", TEMPLATES)
def test_chat_template_families(family, tmp_path):
    assert_same_ids(tmp_path / "model", save_chat_model(tmp_path / "model", TEMPLATES[family]))


def test_published_template(tmp_path):
    files = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["tokenizer*.json"])
    tokenizer = AutoTokenizer.from_pretrained(files)
    save_model("llama-2", tmp_path / "model", vocab_size=len(tokenizer), max_position_embeddings=1024)
    tokenizer.save_pretrained(tmp_path / "model")
    assert_same_ids(tmp_path / "model", tokenizer)


TOOL_TEMPLATE = """{{ bos_token }}{{ strftime_now('%Y') }}{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}
    {% for m in messages %}
        {% if m.name == 'ignored' %}{% continue %}{% endif %}
<|im_start|>{{ m.role }} {{ m.name }} {{ m.tool_call_id }}
        {% if m.reasoning_content and enable_thinking is not false %}<think>{{ m.reasoning_content }}</think>{% endif %}
        {% generation %}{{ m.content or '' }}{% endgeneration %}
        {% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>
    {% endfor %}"""
TOOLS = [{"type": "function", "function": {"name": "add", "description": "<é>", "parameters": {"b": 1.5, "a": True}}}]
TOOL_CHAT = [
    {"role": "user", "content": "Add them.", "name": "operator"},
    {"role": "user", "content": "Unused.", "name": "ignored"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "A sum.",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"y": 2, "x": 1}}}],
    },
    {"role": "tool", "content": "3", "tool_call_id": "call-1"},
]


@pytest.mark.parametrize("template", [TOOL_TEMPLATE, {"default": "{{ bos_token }}", "tool_use": TOOL_TEMPLATE}])
def test_tools_reasoning_and_system_fields(template, tmp_path):
    tokenizer = save_chat_model(model := tmp_path / "model", template)
    records = [
        {"messages": TOOL_CHAT, "tools": TOOLS, "system": "Be exact."},
        {"messages": TOOL_CHAT, "tools": json.dumps(TOOLS), "chat_template_kwargs": {"enable_thinking": False}},
    ]
    system = [{"role": "system", "content": "Be exact."}]
    expected = tokenizer.apply_chat_template(system + TOOL_CHAT, tools=TOOLS, return_dict=False)
    expected += tokenizer.apply_chat_template(TOOL_CHAT, tools=TOOLS, enable_thinking=False, return_dict=False)
    assert_records_have_ids(model, records, expected)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "chat 1: TemplateError: Roles must alternate"),
        ("{{ messages.append(1) }}", "SecurityError"),
        (None, "no chat template"),
    ],
)
def test_chat_that_cannot_be_rendered_is_rejected(template, cause, tmp_path):
    save_chat_model(model := tmp_path / "model", template)
    (file := tmp_path / "chat.json").write_text(json.dumps(MESSAGES))
    assert cause in get_rejection_message("compress", model, "--project", tmp_path / "a.h5", "--calibration", file)


def test_instruction_records_are_chats_or_plain_text(tmp_path):
    records = [{"instruction": "Why?", "input": "", "output": "Because."}]
    tokenizer = save_chat_model(model := tmp_path / "model", TEMPLATES["llama-3"])
    chat = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
    assert_records_have_ids(model, records, tokenizer.apply_chat_template(chat, return_dict=False))
    (model / "chat_template.jinja").unlink()
    assert_records_have_ids(model, records, tokenizer.encode("Why?\n\nBecause.\n\n", add_special_tokens=False))


def test_padding_is_dropped(tmp_path):
    tokenizer = save_chat_model(model := tmp_path / "model", None)
    padded = tokenizer(["One.", "And two."], padding="max_length", max_length=20)
    records = [{"input_ids": padded.input_ids[0], "attention_mask": padded.attention_mask[0]}]
    records.append({"input_ids": padded.input_ids[1]})
    assert_records_have_ids(model, records, tokenizer.encode("One.") + tokenizer.encode("And two."))


def test_parquet_and_arrow_tables(tmp_path):
    tokenizer = save_chat_model(model := tmp_path / "model", TOOL_TEMPLATE)
    pyarrow.parquet.write_table(pyarrow.table({"messages": [TOOL_CHAT]}), file := tmp_path / "chats.parquet")
    assert_file_has_ids(model, file, tokenizer.apply_chat_template(TOOL_CHAT, return_dict=False))

    texts = pyarrow.table({"label": [0, 1, 2], "sentence": ["One.", None, "Two."]})
    for create_writer in (pyarrow.ipc.new_file, pyarrow.ipc.new_stream):
        with create_writer(file := str(tmp_path / "texts.arrow"), texts.schema) as writer:
            writer.write(texts)
        assert_file_has_ids(model, file, tokenizer.encode("One.\n\nTwo."))

    pyarrow.parquet.write_table(pyarrow.table({"title": ["A"], "body": ["Body"]}), file := tmp_path / "two.parquet")
    assert "title, body" in get_rejection_message(
        "compress", model, "--project", tmp_path / "a.h5", "--calibration", file
    )
    options = ["--calibration", file, "--calibration-column", "body", "--samples", 1, "--length", 5]
    assert get_calibration_tokens(model, *options) == [tokenizer.encode("Body")]


def test_sequences_of_text_start_with_bos(tmp_path):
    tokenizer = save_chat_model(model := tmp_path / "model", None)
    sequences = get_calibration_tokens(model, "--calibration", TEXT, "--samples", 8, "--length", 16)
    assert [sequence[0] for sequence in sequences] == [tokenizer.bos_token_id] * 8


@pytest.mark.parametrize("family", ["qwen2", "llama-3", "mistral-0.3"])
def test_chat_model_generates_both_turns(family, tmp_path):
    tokenizer = save_chat_model(model := tmp_path / "model", TEMPLATES[family])
    chat = [{"role": "user", "content": "USER"}, {"role": "assistant", "content": "ASSISTANT"}]
    prefix, separator, _ = re.split("USER|ASSISTANT", tokenizer.apply_chat_template(chat, tokenize=False))
    sequences = get_calibration_tokens(model, "--samples", 4, "--length", 128)
    assert len({tuple(sequence) for sequence in sequences}) == 4
    for sequence in sequences:
        assert re.match(f"{re.escape(prefix)}.+{re.escape(separator)}.", tokenizer.decode(sequence), re.DOTALL)


def test_generation_without_bos_starts_from_eos(tmp_path):
    save_model("llama-2", model := tmp_path / "model", bos_token_id=None)
    assert [sequence[0] for sequence in get_calibration_tokens(model, "--samples", 2, "--length", 8)] == [256, 256]
