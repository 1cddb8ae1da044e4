"""The structure of gate.py: the order of its sections, and its size limits."""

import ast
import re
import tokenize

import gate
from project import GATE_PATH

MAX_DECISION_POINTS = 1080
MAX_REGEX_CHARACTERS = 7200
BRANCH_NODES = (ast.If, ast.IfExp, ast.For, ast.While, ast.ExceptHandler)
SECTION_HEADER_RE = r"(?m)^# === (\w[\w ]*\w).*"


def parse_sections():
    """Return the syntax tree of each section of gate.py by title, in file order."""
    _, *parts = re.split(SECTION_HEADER_RE, GATE_PATH.read_text(encoding="utf-8"))
    return dict(zip(parts[::2], map(ast.parse, parts[1::2])))


def find_external_names(section):
    """Return the names that `section` references but does not bind."""
    nodes = list(ast.walk(section))
    name_nodes = [node for node in nodes if isinstance(node, ast.Name)]
    bound_names = {node.id for node in name_nodes if isinstance(node.ctx, ast.Store)}
    bound_names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound_names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {node.id for node in name_nodes} - bound_names


def find_top_level_names(section):
    """Return the names of the variables, functions and classes at the top level of `section`."""
    names = set()
    for node in section.body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        names |= {getattr(target, "id", getattr(target, "name", "")) for target in targets}
    return names


def test_only_main_flow_references_later_sections():
    sections = parse_sections()

    assert list(sections)[:2] == ["Records", "Main flow"]
    later_names = set()
    for title, section in reversed(sections.items()):
        if title != "Main flow":
            assert find_external_names(section) & later_names == set()
            assert title == "Records" or title in gate.__doc__
        later_names |= find_top_level_names(section)
    # Guards against a vacuous pass: a variable, a class and a function were all collected.
    assert {"CHECKS", "Client", "main"} <= later_names


def count_decision_points(node):
    if isinstance(node, ast.BoolOp):
        return len(node.values) - 1
    if isinstance(node, ast.comprehension):
        return 1 + len(node.ifs)
    return int(isinstance(node, BRANCH_NODES))


def test_decision_points_are_within_limit():
    """Count only branches, so that names, docstrings and intermediate values are not limited."""
    nodes = ast.walk(ast.parse(GATE_PATH.read_text(encoding="utf-8")))

    assert sum(map(count_decision_points, nodes)) <= MAX_DECISION_POINTS


def test_regex_characters_are_within_limit():
    """Count the characters of raw strings, because logic in a regex adds no decision point."""
    with tokenize.open(GATE_PATH) as file:
        tokens = tokenize.generate_tokens(file.readline)
        strings = [token.string for token in tokens if token.type == tokenize.STRING]

    assert sum(len(text) for text in strings if re.match("b?r", text)) <= MAX_REGEX_CHARACTERS
