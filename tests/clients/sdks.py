"""The official clients, which check each answer against their types, before the scripted model."""

import json
import sys

import anthropic
import openai
from anthropic.types import MessageParam, ToolParam
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import FunctionToolParam, ResponseInputParam
from pydantic import BaseModel

MODEL = "local:a"
TEXT = "«<think>\nHm</think>Grüß dich 🦀»"
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
ROUND_TRIP = f"«{CALL}»«It is {{result}}.»"
# The schema must put the missing quote in place of the star.
STRUCTURED = '«{"city*: "Oslo"}»'
TOO_LONG = "x" * 100_000


class Place(BaseModel):
    city: str


def chat_completions(client: openai.OpenAI) -> None:
    def asking(text: str) -> list[ChatCompletionMessageParam]:
        return [{"role": "user", "content": text}]

    chat = client.chat.completions
    with chat.stream(model=MODEL, messages=asking(TEXT), logprobs=True, top_logprobs=2) as stream:
        pieces = [event.delta for event in stream if event.type == "content.delta"]
    assert "".join(pieces) == "Grüß dich 🦀"

    messages = asking(ROUND_TRIP)
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    with chat.stream(model=MODEL, messages=messages, tools=tools) as stream:
        choice = stream.get_final_completion().choices[0]
    [call] = choice.message.tool_calls or []
    assert choice.finish_reason == "tool_calls"
    assert call.function.parsed_arguments == Place(city="Oslo")
    messages.append(json.loads(choice.message.model_dump_json()))
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "cold"})
    reply = chat.create(model=MODEL, messages=messages, tools=tools)
    assert reply.choices[0].message.content == "It is cold."
    assert reply.usage and reply.usage.prompt_tokens_details
    assert reply.usage.prompt_tokens_details.cached_tokens

    parsed = chat.parse(model=MODEL, messages=asking(STRUCTURED), response_format=Place)
    assert parsed.choices[0].message.parsed == Place(city="Oslo")


def completions(client: openai.OpenAI) -> None:
    prompt = "«Hello»<|im_start|>assistant\n"
    choice = client.completions.create(model=MODEL, prompt=prompt, logprobs=1).choices[0]
    assert choice.text == "Hello" and choice.logprobs and choice.logprobs.tokens == list("Hello")
    # The client's type for a chunk wrongly demands a finish reason in each.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=client.api_key)
    chunks = lenient.completions.create(model=MODEL, prompt=prompt, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "Hello"


def responses(client: openai.OpenAI) -> None:
    with client.responses.stream(model=MODEL, input=TEXT) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        assert "".join(pieces) == stream.get_final_response().output_text == "Grüß dich 🦀"

    items: ResponseInputParam = [{"role": "user", "content": ROUND_TRIP}]
    schema = Place.model_json_schema()
    tools = [FunctionToolParam(type="function", name="weather", parameters=schema, strict=True)]
    with client.responses.stream(model=MODEL, input=items, tools=tools) as stream:
        [call] = stream.get_final_response().output
    assert call.type == "function_call" and json.loads(call.arguments) == {"city": "Oslo"}
    items.append(json.loads(call.model_dump_json()))
    items.append({"type": "function_call_output", "call_id": call.call_id, "output": "cold"})
    reply = client.responses.create(model=MODEL, input=items, tools=tools)
    assert reply.output_text == "It is cold."
    assert reply.usage and reply.usage.input_tokens_details.cached_tokens

    parsed = client.responses.parse(model=MODEL, input=STRUCTURED, text_format=Place)
    assert parsed.output_parsed == Place(city="Oslo")

    for is_streamed in (False, True):
        try:
            list(client.responses.create(model=MODEL, input=TOO_LONG, stream=is_streamed))
        except openai.APIError as error:
            assert error.code == "context_length_exceeded"
        else:
            raise AssertionError("an overflow went unnoticed")


def messages(client: anthropic.Anthropic) -> None:
    def asking(text: str) -> list[MessageParam]:
        return [{"role": "user", "content": text}]

    with client.messages.stream(
        model=MODEL, max_tokens=99, messages=asking(TEXT), thinking={"type": "adaptive"}
    ) as stream:
        assert "".join(stream.text_stream) == "Grüß dich 🦀"
        thought = stream.get_final_message().content[0]
    assert thought.type == "thinking" and thought.thinking == "Hm"

    turns = asking(ROUND_TRIP)
    tools = [ToolParam(name="weather", input_schema=Place.model_json_schema())]
    with client.messages.stream(model=MODEL, max_tokens=99, messages=turns, tools=tools) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert first.stop_reason == call.type == "tool_use" and call.input == {"city": "Oslo"}
    turns.append({"role": "assistant", "content": [call]})
    turns.append(
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "cold"}],
        }
    )
    reply = client.messages.create(model=MODEL, max_tokens=99, messages=turns, tools=tools)
    assert reply.content[0].type == "text" and reply.content[0].text == "It is cold."
    count = client.messages.count_tokens(model=MODEL, messages=turns, tools=tools).input_tokens
    assert 0 < count - reply.usage.input_tokens == reply.usage.cache_read_input_tokens

    parsed = client.messages.parse(
        model=MODEL, max_tokens=99, messages=asking(STRUCTURED), output_format=Place
    )
    assert parsed.parsed_output == Place(city="Oslo")

    try:
        client.messages.create(model=MODEL, max_tokens=99, messages=asking(TOO_LONG))
    except anthropic.BadRequestError as error:
        assert "prompt is too long" in error.message
    else:
        raise AssertionError("an overflow went unnoticed")


def main() -> None:
    url, key = sys.argv[1:]
    gpt = openai.OpenAI(base_url=f"{url}/v1", api_key=key, _strict_response_validation=True)
    claude = anthropic.Anthropic(base_url=url, api_key=key, _strict_response_validation=True)
    assert next(iter(gpt.models.list())).id == next(iter(claude.models.list())).id == MODEL
    for check in (chat_completions, completions, responses):
        check(gpt)
        print("ok openai", check.__name__)
    messages(claude)
    print("ok anthropic messages")


if __name__ == "__main__":
    main()
