"""usage: from_sheet.py SHEET.csv PROMPT_FILE > cases/sheet.jsonl

Convert each row of a spreadsheet, saved as "CSV UTF-8", to a case. A column named after one of the
keys below sets that key, and every other column is a variable of the prompt file. PROMPT_FILE is
relative to the generated case file. In a cell, a line break, ; or | separates list items; a comma
does so only in must_not_contain. For items that contain a separator, write a JSON list.
"""

import csv
import difflib
import hashlib
import io
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

STRING_KEYS = ("id", "prompt", "xfail", "note")
LIST_SEPARATORS = {  # for each check that takes a list
    "must_not_contain": r"[\n;|]|(?<!\d),|,(?!\d)",  # 1,450 is not split
    **dict.fromkeys(["must_contain", "must_contain_any", "starts_with", "one_of"], r"[\n;|]"),
    **dict.fromkeys(["must_match", "must_not_match", "judge"], r"\n"),
}
LIMIT_CHECKS = [
    f"{prefix}_{unit}" for prefix in ("min", "max") for unit in ("words", "chars", "bullets")
]
JSON_CHECKS = (*LIMIT_CHECKS, "min_similarity", "json", "snapshot", "fields", "schema", "tool_call")
CHECKS = (*LIST_SEPARATORS, *JSON_CHECKS, "similar_to")


def parse_header(cells: list[str]) -> list[str]:
    names = []
    for cell in cells:
        name = "_".join(cell.split())
        key = name.lower()
        close_matches = difflib.get_close_matches(
            key, CHECKS, 1, 0.5 if key.startswith("must") else 0.85
        )
        if key in (*STRING_KEYS, *CHECKS):
            name = key
        elif close_matches:
            raise ValueError(f'unknown check column "{cell}"; did you mean "{close_matches[0]}"?')
        if name and name in names:
            raise ValueError(f'duplicate column "{cell}"; merge the two')
        names.append(name)
    if not set(names) & set(CHECKS):
        raise ValueError("no column is a check, such as must_contain; put the header in row 1")
    return names


def parse_check(key: str, cell: str) -> object:
    if key in LIST_SEPARATORS and not cell.startswith('["'):
        return [text.strip() for text in re.split(LIST_SEPARATORS[key], cell) if text.strip()]
    if key == "similar_to" or (key, cell) == ("json", "fenced"):
        return cell
    try:
        value = json.loads(cell.lower() if cell.isalpha() else cell)  # Excel writes TRUE
    except ValueError:
        value = None
    if value is None:
        raise ValueError(f'{key}: expected a number, JSON or an empty cell, got "{cell}"')
    return value


def make_case(row: dict[str, str], prompt_file: str) -> dict[str, object]:
    variables = {
        name: cell for name, cell in row.items() if name not in (*STRING_KEYS, *CHECKS, "")
    }
    strings = {key: cell for key, cell in row.items() if cell and key in STRING_KEYS}
    checks = {key: parse_check(key, cell) for key, cell in row.items() if cell and key in CHECKS}
    # The id comes from the input and not from the row's number, so sorting the sheet keeps it.
    input_text = " ".join([*variables.values(), strings.get("prompt", "")])
    words = re.findall(r"\w+", input_text.lower())[:4]
    case_id = "-".join([*words, hashlib.sha256(input_text.encode()).hexdigest()[:6]])
    return {"id": case_id, "prompt_file": prompt_file, "vars": variables, **strings, **checks}


def iter_cases(text: str, prompt_file: str) -> Iterator[dict[str, object]]:
    """Yield a case per nonempty row. Raises ValueError, whose message starts with the line."""
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
    line_number = 1  # where the current row starts
    try:
        names = parse_header(next(rows, []))
        line_number = rows.line_num + 1
        for cells in rows:
            if len(cells) > len(names):
                raise ValueError(f"more cells than columns; quote any cell that has {delimiter!r}")
            row = dict.fromkeys(names, "") | dict(zip(names, map(str.strip, cells)))
            if any(cell for name, cell in row.items() if name):
                yield make_case(row, prompt_file)
            line_number = rows.line_num + 1
    except csv.Error as error:
        hint = 'close the quoted cell, and write a quote inside it as ""'
        raise ValueError(f"{line_number}: invalid CSV ({error}); {hint}") from None
    except ValueError as error:
        raise ValueError(f"{line_number}: {error}") from None


def main(sheet: str, prompt_file: str) -> None:
    try:
        cases = list(iter_cases(Path(sheet).read_text(encoding="utf-8-sig"), prompt_file))
    except UnicodeDecodeError:
        sys.exit(f'{sheet}:1: the encoding is not UTF-8; save it as "CSV UTF-8"')
    except ValueError as error:
        sys.exit(f"{sheet}:{error}")
    for case in cases:
        print(json.dumps(case))


if __name__ == "__main__":
    main(*sys.argv[1:])
