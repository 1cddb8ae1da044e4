"""usage: rewrite.py PROMPT_FILE FEEDBACK [GATE_FLAG...]

Have the model revise a prompt file according to FEEDBACK. The revision is kept only if it passes
the gate with HEAD as the baseline. Run it from the directory of gate.py, with the MC_* variables.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, os.getcwd())
import gate

INSTRUCTIONS = (
    "Revise the prompt so that it meets the feedback. Keep its {{variables}}, its role lines and "
    "all that the feedback does not touch. Answer with the revised prompt alone."
)


def revise_prompt(prompt: str, feedback: str) -> str:
    """Send one request through the gate, which rejects a truncated reply and removes reasoning."""
    user_message = f"Feedback: {feedback}\n\nPrompt:\n{prompt}"
    case = {"id": "revision", "system": INSTRUCTIONS, "prompt": user_message, "min_chars": 1}
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "case.jsonl").write_text(json.dumps(case))
        flags = ["--cases", directory, "--out", directory, "--runs", 1, "--min-pass", 1]
        result = gate.run([*flags, "--show"])
    if not result["ok"]:
        sys.exit(f"Not kept: {result.get('error') or result['cases'][0]['reasons'][0]}")
    return result["cases"][0]["reply"] + "\n"


def main(prompt_file: str, feedback: str, *flags: str) -> None:
    path = Path(prompt_file)
    original = path.read_bytes()
    revision = revise_prompt(original.decode("utf-8-sig"), feedback)
    is_accepted = False
    try:
        path.write_bytes(revision.encode())
        result = gate.run(["--baseline", "HEAD", "--if-changed", *flags])
        # If no case uses this file, "total" is 0 and nothing was tested.
        is_accepted = result["ok"] and result["total"] > 0
    finally:
        if not is_accepted:
            path.write_bytes(original)
    if not is_accepted:
        cases = result.get("cases", [])
        failures = [f"{case['id']}: {case['reasons']}" for case in cases if case["reasons"]]
        sys.exit(f"Not kept: {result.get('error') or '; '.join(failures) or 'no request changed'}")
    print(f"Kept: {result['passed']} of {result['total']} runs passed. See git diff {path}")


if __name__ == "__main__":
    main(*sys.argv[1:])
