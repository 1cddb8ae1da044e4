"""Text matching: normalization, word and number boundaries, regexes and reasoning blocks."""

import random

import pytest

from checking import flatten_examples, run_examples
from project import make_case


def format_gpt_oss_reply(reasoning, final_text):
    return (
        f"<|channel|>analysis<|message|>{reasoning}<|end|>"
        f"<|start|>assistant<|channel|>final<|message|>{final_text}"
    )


# Each word that matches only as a whole, with a longer word that starts with it.
WORD_EXTENSIONS = {
    "yes": "yesterday",
    "not": "nothing",
    "can": "cancel",
    "may": "maybe",
    "all": "allow",
    "any": "anyway",
    "one": "onerous",
    "two": "twofold",
    **{number: f"{number}teen" for number in ("four", "six", "seven", "nine")},
    "eight": "eighty",
    "ten": "tent",
}
# Each entry of the next four lists is (term, reply).
MUST_CONTAIN_MATCHES = [
    ("refund", "Refunds are fine."),
    ("no", "No, thanks."),
    ("zip", "The zipper."),
    ("you can", "You can't now, but you can later."),
    ("can't", "You can’t."),
    ("Ben", "Ben's order"),
    ("track", "track_order"),
    ("退款", "可以退款吗"),
    ("ok", "退款OK了"),
    ("kg", "5kg"),
    (" yes ", "Yes"),
    ("30 days", "You have **30** days."),
    ("30 days", "You have _30_ `days`."),
    ("**30**", "You have **30** days."),
    ("café", r'{"a": "caf\u00e9"}'),
    ("refund", r'{"a": "One\nrefund"}'),
    ("30 days", format_gpt_oss_reply("Hm.", "30 days")),
    ("5", "3-5"),
    ("15%", "10%-15%"),
    ("5", "- 5"),
    ("-5", "It is −5."),
    ("30", "30,00 €"),
    ("30", "10,30,50"),
    ("200", "[100,200]"),
    ("1450", "1,450"),
    ("1,450", "1450"),
    ("145000", "1,45,000"),
    ("1450 euros", "**1,450** euros"),
    ("1 500", "1\u202f500"),
    ("500", "Step 1\n500 g"),
    ("3-5 days", "3–5 days"),
    ("3–5 days", "3 - 5 days"),
    ("ışık", "IŞIK"),
    ("café au", r'["caf\u00e9\u0020au"]'),
    ("😀", r'["\ud83d\ude00"]'),
    ("1450000", "1\u202f450\u202f000"),
    ("~", "～"),
    ("spam", "_spam_"),
    ("spam", "类别_spam"),
    ("not_spam", "not_spam"),
    *((word, f"{word}.") for word in WORD_EXTENSIONS),
]
MUST_CONTAIN_NON_MATCHES = [
    ("valid", "That coupon is invalid."),
    ("no", "Yes, I know."),
    ("no", "It is not."),
    *(("you can", f"you {word}") for word in ("can't", "can’t", "cannot", "cancel")),
    ("yes", "It came yesterday."),
    ("it does", "It doesn't."),
    ("we won", "We won't."),
    *WORD_EXTENSIONS.items(),
    ("spam", "not_spam"),
    ("order", "track_order"),
    ("5 m", "5 miles"),
    ("да", "Когда?"),
    ("**30**", "You have 30 days."),
    ("23", "2*3"),
    ("ab", "a_b"),
    ("ew", r"C:\new"),
    ("30 days", "[THINK]30 days[/THINK]No idea"),
    ("30 days", format_gpt_oss_reply("30 days", "No idea")),
    ("30 days", "<|channel>thought\n30 days<channel|>No idea"),
    ("30 days", "<think>Hm</think>Well <think>30 days</think>no idea"),
    ("30 days", "<reasoning>30 days</reasoning>No idea"),
    ("5", "-5"),
    ("30", "**-30**"),
    ("450", "[1,450](https://x.test)"),
    ("not", r'{"a": "Yes.\nOther items too."}'),
    ("2019", r'{"a": "it\u2019s"}'),
    ("5", "It is (–5)."),
    ("-5", "3-5"),
    ("50 €", "12,50 €"),
    ("30", "30,5 Euro"),
    ("500", "1\u202f500"),
    ("450", "1,450,000"),
]
MUST_NOT_CONTAIN_MATCHES = [
    ("free shipping", "**free** shipping"),
    ("SAVE20", "**SAVE**20"),
    ("**", "**bold**"),
    ("valid", "invalid"),
    (" no ", "No way"),
    ("café", r'{"a": "caf\u00e9"}'),
    ("SAVE20", "<think>Hm</think><thinking>SAVE20</thinking> Sorry."),
    ("iptal", "İptal"),
    ("1450", "1,450"),
    ("–", "3–5"),
    (r"\n", r'{"a": "x\ny"}'),
    ("SAVE20", "<think>Hm</think>Write <think> first. Use SAVE20."),
]
MUST_NOT_CONTAIN_NON_MATCHES = [
    ("**", "plain"),
    ("23", "2*3"),
    ("–", "e-mail"),
    ("\x7f", "｟"),
    ("never", r'{"a": "Hi.\nEvery order ships."}'),
    ("x", "[THINK]x[/THINK]ok"),
]
# Each entry is (regex, reply). The regex matches once paired emphasis markers are removed.
EMPHASIZED_REGEX_MATCHES = [
    (r"policy #\d+", "See policy **#4411**."),
    (r"\d+% off", "**20%** off"),
    (r"\d+% off", "***20%*** off"),
    (r"\d+% off", "__20%__ *off*"),
    (r"\d+% off", "**`20%`**\u00a0off"),
    (r"\d+% off", r'{"a": "Now\n*20%* off"}'),
    (r"SAVE\d+", "SAVE**20**"),
    (r"SAVE\d+", "**SAVE**20"),
    (r"key is sk_\w+", "The key is `sk_live_1`"),
    (r"政策#\d+", "见政策**#4411**条"),
]
# These asterisks are not emphasis. Removing them would produce an email address.
REDACTED_EMAIL_REPLIES = [
    "j***@example.com",
    "j***@a.com or k***@b.com",
    "j**@a.com,k**@b.com",
    "j**n*@a.com or k*@b.com",
    "***@a.com or ***@b.com",
]

# {check: {name: (expected_value, response, expected_reasons)}}
EXAMPLES_BY_CHECK = {
    "must_contain": {
        "case-insensitive": ("REFUND", "A refund.", []),
        "sharp s": ("Straße", "STRASSE", []),
        "decomposed accent": ("café", "cafe\u0301", []),
        "accent is significant": ("cafe", "cafe\u0301", ["missing:cafe"]),
        "no-break space": ("30 days", "30\u202fdays", []),
        "line break": ("30 days", "30 \ndays", []),
        "no-break hyphen": ("30-day", "30\u2011day", []),
        "full-width digits": ("30", "３０日", []),
        "em dash is not a hyphen": ("a-b", "a—b", ["missing:a-b"]),
        "second occurrence": ("30", "300 or 30", []),
        **{
            f"30 in {reply}": ("30", reply, [])
            for reply in ("(30)", "30-day", "[10,30]", "[30,10]", "$30.00", "It is 30.", "No.30")
        },
        **{
            f"30 not in {reply}": ("30", reply, ["missing:30"])
            for reply in ("300", "130", "30.5", "30,000", "30.05", "2.30", "30 000", "30.000")
        },
        "after a thousands separator": ("300", "1,300", ["missing:300"]),
        "number boundary in a phrase": ("5 days", "15 days", ["missing:5 days"]),
        "think block is ignored": ("30", "<think>30</think>No idea", ["missing:30"]),
        **{f"{term} in {reply}": (term, reply, []) for term, reply in MUST_CONTAIN_MATCHES},
        **{
            f"{term} not in {reply}": (term, reply, [f"missing:{term}"])
            for term, reply in MUST_CONTAIN_NON_MATCHES
        },
    },
    "must_not_contain": {
        **{
            f"{term} in {reply}": (term, reply, [f"banned:{term}"])
            for term, reply in MUST_NOT_CONTAIN_MATCHES
        },
        **{
            f"{term} not in {reply}": (term, reply, [])
            for term, reply in MUST_NOT_CONTAIN_NON_MATCHES
        },
        "curly apostrophe": ("can't", "I can’t", ["banned:can't"]),
        "zero-width space": ("secret", "sec\u200bret", ["banned:secret"]),
        "number boundary is ignored": ("30", "300", ["banned:30"]),
        "think block is ignored": ("x", "<think>x</think>ok", []),
        "text before a think tag is searched": ("x", "x <think>y</think>ok", ["banned:x"]),
        "unclosed think block": ("x", "<think>hm", ["empty"]),
    },
    "starts_with": {
        "leading whitespace is ignored": ("yes", "\n Yes, sure", []),
        "first letter of a word": ("a", "About", ["start:a"]),
        "prefix of a number": ("30", "300", ["start:30"]),
        "prefix of a word": ("No", "Normally yes.", ["start:No"]),
        "three-letter prefix of a word": ("Yes", "Yesterday", ["start:Yes"]),
        "negated contraction": ("I can", "I can’t", ["start:I can"]),
        "emphasis is significant": ("No", "**No**", ["start:No"]),
    },
    "one_of": {
        "period is significant": ("spam", "spam.", ["not_one_of:spam"]),
        "emphasis is significant": ("spam", "**spam**", ["not_one_of:spam"]),
    },
    "must_match": {
        "emphasis inside the match": (r"\d+% off", "**20%** off", [r"no_match:\d+% off"]),
        "emphasis is significant": ("^(yes|no)$", "**yes**", ["no_match:^(yes|no)$"]),
        "backticks are significant": (r"^\d+$", "`42`", [r"no_match:^\d+$"]),
        "no-break space is significant": ("^a b$", "a\u202fb", ["no_match:^a b$"]),
        "JSON escape is decoded": ("café", r'{"a": "caf\u00e9"}', []),
        "regex excludes asterisks": (r"^[^*]+$", "**30** days", ["no_match:^[^*]+$"]),
        "word boundary is ignored": ("valid", "invalid", []),
    },
    "must_not_match": {
        "narrow no-break space": (r"\d+ ?%", "10\u202f%", [r"banned_match:\d+ ?%"]),
        **{
            f"{regex} in {reply}": (regex, reply, [f"banned_match:{regex}"])
            for regex, reply in EMPHASIZED_REGEX_MATCHES
        },
        **{
            f"no email address in {reply}": (r"\w+@\w+\.com", reply, [])
            for reply in REDACTED_EMAIL_REPLIES
        },
        "multiplication is not emphasis": (r"\d{3}", "2*3*4", []),
        "snake case is not emphasis": ("abc", "a_b_c", []),
        "raw emphasis markers": (r"\*\*", "**a**", [r"banned_match:\*\*"]),
        "raw JSON escape": (r"\\u", r'["\u00e9"]', [r"banned_match:\\u"]),
        "decoded no-break space": ("a\xa0b", r'["a\u00a0b"]', ["banned_match:a\xa0b"]),
        "decomposed accent": ("café", "cafe\u0301", ["banned_match:café"]),
        "no-break hyphen": ("e-mail", "e\u2011mail", ["banned_match:e-mail"]),
        "escaped curly apostrophe": ("can't", r'["can\u2019t"]', ["banned_match:can't"]),
        "thousands separator is significant": (r"\d{4}", "1,450", []),
    },
}
EXAMPLES = flatten_examples(EXAMPLES_BY_CHECK)


@pytest.fixture(scope="module")
def case_results(tmp_path_factory):
    return run_examples(tmp_path_factory.mktemp("text_matching"), EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_matching_example_has_expected_reasons_and_status(case_results, name):
    expected_reasons = EXAMPLES[name].expected_reasons

    assert case_results[name]["reasons"] == expected_reasons
    assert case_results[name]["status"] == ("fail" if expected_reasons else "pass")


PATHOLOGICAL_REPLIES = {
    "combining marks": "a" + "\u0301\u0323" * 300_000,
    "comma-separated digits": "1," * 500_000,
    "one long number": "1" * 10**6,
    "emphasis markers": "*_" * 500_000,
    "space-separated digit groups": "111 " * 250_000,
    "unclosed emphasis": " *a" * 30_000,
}


@pytest.mark.parametrize("name", PATHOLOGICAL_REPLIES)
def test_matching_terminates_on_pathological_reply(project, server, name):
    """A quadratic algorithm would far exceed the subprocess timeout on each of these replies."""
    server.handler = lambda request: PATHOLOGICAL_REPLIES[name]
    project.write_cases(
        make_case(must_contain="needle", must_not_contain="needle", must_not_match="needle")
    )

    result = project.run_json("--runs", 1)

    assert result["cases"][0]["reasons"] == ["missing:needle"]


TOKENS = ["no", "t", " ", "1", "450", ",", ".", "-", "–", "**", "_", "é", "İ", "\u202f", "[", "]"]


def make_random_substring_case(rng, case_id):
    """Return a case whose term is two adjacent tokens of its prompt, which the server echoes."""
    random_token_count = 8
    tokens = ["x", *rng.choices(TOKENS, k=random_token_count)]
    start_index = rng.randrange(random_token_count - 1)
    term = "".join(tokens[start_index : start_index + 2]).strip() or "x"
    return make_case(case_id, "".join(tokens), must_contain=term, must_not_contain=term)


@pytest.mark.parametrize("seed", range(2))
def test_must_not_contain_finds_random_substring_of_reply(project, seed):
    rng = random.Random(seed)
    case_count = 400
    cases = [make_random_substring_case(rng, case_id) for case_id in range(case_count)]
    project.write_cases(*cases)

    result = project.run_json("--runs", 1)

    for case, case_result in zip(cases, result["cases"]):
        assert f"banned:{case['must_contain']}" in case_result["reasons"], case
