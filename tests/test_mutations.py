"""The mutation operator that deletes one alternative of a regex."""

import pytest

from mutations import iter_alternative_deletions, iter_mutants


@pytest.mark.parametrize(
    ("pattern", "expected_patterns"),
    [
        ("a|b|c", ["b|c", "a|c", "a|b"]),
        ("x(a|b)|c", ["x(b)|c", "x(a)|c", "c", "x(a|b)"]),
        ("(?i)a|b", ["(?i)b", "(?i)a"]),
        ("(?<!a|b)", ["(?<!b)", "(?<!a)"]),
        ("(?P<n>a|b)(?P=n)", ["(?P<n>b)(?P=n)", "(?P<n>a)(?P=n)"]),
        ("(?:a|)", ["(?:)", "(?:a)"]),
        (r"a\|b[|(][]|][^]|][\]|](?#|)", []),
        (r"\(a|b\\", [r"b\\", r"\(a"]),
        ("#a|b", ["b", "#a"]),
        ("(?x)a # c|(\n|b # d|", ["(?x)b # d|", "(?x)a # c|(\n"]),
    ],
)
def test_each_alternative_is_deleted_once(pattern, expected_patterns):
    patterns = [remaining for _, remaining in iter_alternative_deletions(pattern)]

    assert patterns == expected_patterns


@pytest.mark.parametrize(
    ("statement", "expected_statements"),
    [
        ("A_RE = 'a|b'", ["A_RE = 'b'", "A_RE = 'a'"]),
        ("A_RE = f'{x}|b'", ["A_RE = f'b'", "A_RE = f'{x}'"]),
        ("A_PATTERNS = ('a', 'b')", ["A_PATTERNS = ('b',)", "A_PATTERNS = ('a',)"]),
        ("re.search('a|b', 'c|d')", ["re.search('b', 'c|d')", "re.search('a', 'c|d')"]),
        ("re.compile('a # b|c', re.VERBOSE)", []),
        ("TABLE_HEADER = 'a|b'", []),
    ],
)
def test_only_regex_strings_lose_an_alternative(statement, expected_statements):
    mutants = iter_mutants(f"# === Title\n{statement}", ["Title"])

    sources = [mutant.format_source() for mutant in mutants if mutant.deleted_alternative]

    assert sources == expected_statements
