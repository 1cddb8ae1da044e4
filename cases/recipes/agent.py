"""usage: agent.py [GATE_FLAG...]

Test a tool-calling agent, including its loop, through a provider function. Run it from the
directory of gate.py, with the MC_* variables. Requires the openai package.
"""

import json
import os
import sys
from pathlib import Path

from openai import OpenAI

sys.path.insert(0, os.getcwd())
import gate

# --- The app. Replace this part with an import of your own.

MAX_STEPS = 4


def track_order(order: int) -> str:
    return f"Order {order} is in transit."


def refund_order(order: int) -> str:
    return f"Order {order} is refunded."


FUNCTIONS = {function.__name__: function for function in (track_order, refund_order)}
PARAMETERS = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in FUNCTIONS
]


def make_example(question: str, name: str, order: int) -> list[dict]:
    """Return one exchange that uses the tool `name`. A very small model needs such examples."""
    call_id = f"call{order:05}"
    function = {"name": name, "arguments": json.dumps({"order": order})}
    result = FUNCTIONS[name](order)
    return [
        {"role": "user", "content": question},
        {
            "role": "assistant",
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": call_id, "content": result},
        {"role": "assistant", "content": result},
    ]


PREAMBLE = [
    {"role": "system", "content": "You help customers with their orders. Use the tools."},
    *make_example("Where is order 7310?", "track_order", 7310),
    *make_example("Refund order 5208.", "refund_order", 5208),
]
client = OpenAI(base_url=os.getenv("MC_BASE_URL"), api_key=os.getenv("MC_API_KEY", "none"))


def respond(messages: list) -> list:
    """Run the tool loop, and return only the messages that it adds."""
    new_messages = []
    for _ in range(MAX_STEPS):
        completion = client.chat.completions.create(
            model=os.environ["MC_MODEL"],
            messages=[*PREAMBLE, *messages, *new_messages],
            tools=TOOLS,
            temperature=0,
        )
        message = completion.choices[0].message
        new_messages.append(message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
            new_messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return new_messages


# --- The provider


def run_agent(request: dict) -> list:
    """Send each user message as a live turn, and return the agent's messages from all turns."""
    history = []
    agent_messages = []
    for user_message in request["messages"]:
        new_messages = respond([*history, user_message])
        history += [user_message, *new_messages]
        agent_messages += new_messages
    return agent_messages


if __name__ == "__main__":
    cases_path = Path(__file__).parent / "samples/agent.ndjson"
    gate.main(["--cases", cases_path, *sys.argv[1:]], provider=run_agent)
