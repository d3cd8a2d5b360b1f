"""The images and tools of a dataset's row. The engine tier compares their tokens with Transformers'."""

import base64

import pytest

from rollout_fleet.client.sampling.chats import apply_row, to_vllm_messages

URL = "https://example.com/cat.png"
INLINE = "data:image/png;base64," + base64.b64encode(b"pixels").decode()


def user(*content):
    return [{"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}]


def text(words):
    return {"type": "text", "text": words}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize(
    ("chat", "row", "expected"),
    [
        (user("Hi"), {"images": [b"pixels"]}, user(image(INLINE), text("Hi"))),
        (user("Hi"), {"image": {"bytes": b"pixels", "path": None}}, user(image(INLINE), text("Hi"))),
        (user("<image>or<image>"), {"images": [URL, INLINE]}, user(image(URL), text("or"), image(INLINE))),
        (user(text("Hi"), {"type": "image", "text": None}), {"image": URL}, user(text("Hi"), image(URL))),
        (user({"type": "image", "url": URL}), {"images": [URL]}, user(image(URL))),
        (user({"type": "image", "image": b"pixels"}), {}, user(image(INLINE))),
        (user("<image>"), {"images": None, "tools": "", "image": "python:3.11"}, user("<image>")),
    ],
)
async def test_images_go_where_the_chat_has_places_for_them(chat, row, expected):
    before = repr(chat)
    prompt, _ = await apply_row(chat, row, {})

    assert to_vllm_messages(prompt) == expected
    assert repr(chat) == before


async def test_an_image_is_read_from_its_path(tmp_path):
    (tmp_path / "cat.png").write_bytes(b"pixels")
    prompt, _ = await apply_row(user("<image>"), {"image": str(tmp_path / "cat.png")}, {})

    assert to_vllm_messages(prompt) == user(image(INLINE))


@pytest.mark.parametrize(
    ("prompt", "row", "cause"),
    [
        ("Hi", {"images": [URL]}, "has images, which only a chat template"),
        ([1, 2], {"tools": [{"name": "add"}]}, "has tools, which only a chat template"),
        (user("Hi"), {"tools": ["add"]}, "list of JSON schemas"),
        (user("Hi"), {"tools": "add"}, "list of JSON schemas"),
        (user("<image>"), {"images": [URL, URL]}, "2 images, but its chat has places for 1"),
        (user({"type": "image"}), {}, "place for an image"),
        (user("Hi"), {"images": ["missing.png"]}, "'missing.png' cannot be read"),
        (user("Hi"), {"images": [7]}, "not a int"),
        ([{"role": "assistant", "tool_calls": [{"name": "add", "arguments": "{1"}]}], {}, "call to add"),
    ],
)
async def test_what_cannot_reach_the_prompt_is_refused(prompt, row, cause):
    with pytest.raises(ValueError, match=cause):
        to_vllm_messages((await apply_row(prompt, row, {}))[0])
