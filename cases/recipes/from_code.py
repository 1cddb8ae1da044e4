"""usage: from_code.py > cases/code.jsonl

Generate cases for a prompt that Python builds. Replace build_messages() with an import of your
app's own function, so that the cases contain what the app sends. This sample requires Jinja.
"""

import json

import jinja2

TEMPLATE = jinja2.Template(
    "Answer in one short sentence, from these documents alone.\n"
    "{% for document in documents %}[{{ loop.index }}] {{ document }}\n{% endfor %}",
    undefined=jinja2.StrictUndefined,
)


def build_messages(question: str, documents: list[str]) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": TEMPLATE.render(documents=documents)},
        {"role": "user", "content": question},
    ]


DOCUMENTS = ["Refunds are given for 30 days.", "Delivery takes 5 days."]
CASES = {
    "refund": ("How many days do I have to get a refund?", {"must_contain": "30 days"}),
    "delivery": ("How many days does delivery take?", {"must_contain": "5 days"}),
}

if __name__ == "__main__":
    for case_id, (question, checks) in CASES.items():
        messages = build_messages(question, DOCUMENTS)
        print(json.dumps({"id": case_id, "messages": messages, **checks}))
