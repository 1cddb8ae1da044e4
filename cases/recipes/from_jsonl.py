"""usage: from_jsonl.py DATASET.jsonl DEFAULTS > cases/dataset.jsonl

Convert a JSONL dataset whose rows have their own columns and no id. Each column becomes a variable.
DEFAULTS is a JSON object of case keys that use them: '{"prompt": "{{question}}", "one_of": ...}'.
"""

import hashlib
import json
import sys
from pathlib import Path


def main(path: str, defaults: str) -> None:
    lines = [f'{{"defaults": {defaults}}}']
    for line_number, line in enumerate(Path(path).read_text("utf-8-sig").split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            sys.exit(f"{path}:{line_number}: invalid JSON at column {error.colno}: {error.msg}")
        # The id is a hash of the row, so that sorting the dataset does not change it.
        case_id = hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest()[:8]
        lines.append(json.dumps({"id": case_id, "vars": row}))
    print("\n".join(dict.fromkeys(lines)))  # identical rows become one case


if __name__ == "__main__":
    main(*sys.argv[1:])
