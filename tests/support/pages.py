"""The pages of the manual and their code blocks, for the tests that execute them."""

import re

from project import ROOT

PAGE_NAMES = [
    "README.md",
    *(f"{directory}/README.md" for directory in ("cases", "hooks", "runs", "tests")),
]
PAGES = {name: (ROOT / name).read_text(encoding="utf-8") for name in PAGE_NAMES}
CODE_BLOCKS = [
    (language, text)
    for page in PAGES.values()
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", page)
]


def get_sample(language, marker):
    """Return the only code block in `language` that contains `marker`."""
    (text,) = [text for name, text in CODE_BLOCKS if name == language and marker in text]
    return text
