"""A model for `inspect eval`, which solves the manual's task with both of its tools."""

from inspect_ai.model import ModelOutput, ModelUsage, modelapi
from inspect_ai.model._providers.mockllm import MockLLM

MODEL = "script/model"
CALLS = [
    ("text_editor", {"command": "create", "path": "/data/count.sh", "file_text": "wc -w <list\n"}),
    ("text_editor", {"command": "str_replace", "path": "/data/count.sh", "old_str": "-w", "new_str": "-l"}),
    ("bash_session", {"action": "type_submit", "input": "cd /data; WORD=lines"}),
    ("bash_session", {"action": "type_submit", "input": "echo $(. ./count.sh) $WORD by $(cat count.sh)"}),
]


def reply(messages, *_):
    answers = [message.text for message in messages if message.role == "tool"]
    name, arguments = (
        CALLS[len(answers)] if len(answers) < len(CALLS) else ("submit", {"answer": answers[-1]})
    )
    output = ModelOutput.for_tool_call("script", name, arguments)
    # Without a count of tokens, the mock would download a tokenizer to make one.
    output.usage = ModelUsage()
    return output


@modelapi("script")
class Script(MockLLM):
    def __init__(self, model_name, **arguments):
        super().__init__(model_name, custom_outputs=reply, **arguments)
