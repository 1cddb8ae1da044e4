"""Mutation operators for Python source code, used by tests/mutants."""

import ast
import copy
import re
from typing import NamedTuple, Optional

OPERATOR_SWAPS = {
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
}
BUILTIN_SWAPS = {"any": "all", "all": "any", "min": "max", "max": "min"}
REMOVABLE_STATEMENTS = (ast.Expr, ast.AugAssign, ast.Raise, ast.Continue)
REGEX_NAME_RE = r"\w+_(RE|PATTERNS)"
REGEX_FUNCTION_RE = r"re\.(compile|search|match|fullmatch|split|findall|finditer|subn?)"
# An escape, a character class, a comment group, the opening of a group, or any one character.
REGEX_TOKEN_RE = (
    r"\\.|\[\^?]?(?:\\.|[^]\\])*]|\(\?#[^)]*\)|\(\?P=\w+\)|\(\?[a-zA-Z]+\)"
    r"|\((?:\?(?:P<\w+>|<?[=!]|>|\(\w+\)|[a-zA-Z-]*:))?|."
)
FIELD_CODE_POINT = 0xF0000  # private-use characters represent the fields of an f-string


class Mutant(NamedTuple):
    section: str
    tree: ast.Module
    original: ast.AST
    replacement: ast.AST
    deleted_alternative: Optional[str] = None  # set only for a regex mutant

    def format_source(self):
        """Return the source of `tree` with `original` replaced by `replacement`."""
        # The memo argument makes deepcopy substitute the node.
        tree = copy.deepcopy(self.tree, {id(self.original): copy.deepcopy(self.replacement)})
        return ast.unparse(ast.fix_missing_locations(tree))

    def __str__(self):
        if self.deleted_alternative is not None:
            return f"line {self.original.lineno}, without `{self.deleted_alternative}`"
        original, replacement = (
            " ".join(ast.unparse(node).split())[:90] for node in (self.original, self.replacement)
        )
        return f"line {self.original.lineno}, `{original}` -> `{replacement}`"


def replace_fields(node, **fields):
    """Return a shallow copy of `node` with `fields` replaced."""
    return type(node)(**{**dict(ast.iter_fields(node)), **fields})


def omit_each_item(items):
    """Return every list that results from omitting one of `items`."""
    return [items[:index] + items[index + 1 :] for index in range(len(items))]


def iter_replacements(node):
    """Yield each mutated version of `node`."""
    if isinstance(node, ast.Compare):
        for index, operator in enumerate(node.ops):
            yield replace_fields(
                node,
                ops=[*node.ops[:index], OPERATOR_SWAPS[type(operator)](), *node.ops[index + 1 :]],
            )
    if isinstance(node, (ast.BoolOp, ast.BinOp)) and type(node.op) in OPERATOR_SWAPS:
        yield replace_fields(node, op=OPERATOR_SWAPS[type(node.op)]())
    if isinstance(node, ast.BoolOp):
        yield from (
            replace_fields(node, values=remaining) for remaining in omit_each_item(node.values)
        )
    if isinstance(node, ast.UnaryOp):
        yield node.operand
    if isinstance(node, (ast.If, ast.IfExp)):
        yield from (replace_fields(node, test=ast.Constant(value)) for value in (True, False))
    if isinstance(node, (ast.Tuple, ast.Set, ast.List)) and has_removable_elements(node):
        yield from (replace_fields(node, elts=remaining) for remaining in omit_each_item(node.elts))
    if isinstance(node, ast.Constant) and isinstance(node.value, bool):
        yield ast.Constant(not node.value)
    if isinstance(node, ast.Constant) and type(node.value) in (int, float):
        yield ast.Constant(node.value * 2 if node.value else 1)
    if isinstance(node, ast.Name) and node.id in BUILTIN_SWAPS:
        yield ast.Name(BUILTIN_SWAPS[node.id])
    has_constant_value = isinstance(getattr(node, "value", None), ast.Constant)  # e.g. a docstring
    if isinstance(node, REMOVABLE_STATEMENTS) and not has_constant_value:
        yield ast.Pass()


def has_removable_elements(node):
    """Return whether `node` has several simple elements and is not an assignment target."""
    simple_types = (ast.Constant, ast.Name, ast.Starred)
    is_load = not isinstance(getattr(node, "ctx", None), ast.Store)
    return (
        is_load and len(node.elts) > 1 and all(isinstance(item, simple_types) for item in node.elts)
    )


def iter_runtime_nodes(node):
    """Yield `node` and its descendants, except type annotations and Callable aliases."""
    if isinstance(node, ast.Subscript) and getattr(node.value, "id", "") == "Callable":
        return
    yield node
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in ("annotation", "returns"):
                yield from iter_runtime_nodes(child)


def iter_alternative_deletions(pattern, is_verbose=False):
    """Yield (alternative, `pattern` without it) for each alternative, at any depth."""
    is_verbose = is_verbose or re.match(r"\s*\(\?[a-zA-Z]*x[a-zA-Z]*\)", pattern)
    token_re = (r"#[^\n]*|" if is_verbose else "") + REGEX_TOKEN_RE
    open_groups = [[0]]  # for each group, the start index of each alternative so far
    for token in re.finditer(token_re, f"{pattern}\n)", re.DOTALL):
        if re.fullmatch(r"\(\?[a-zA-Z]+\)", token[0]):  # global flags apply to every alternative
            open_groups[-1][-1] = token.end()
        elif token[0] == "|":
            open_groups[-1].append(token.end())
        elif token[0].startswith("(") and not re.match(r"\(\?(#|P=)", token[0]):
            open_groups.append([token.end()])
        elif token[0] == ")" and open_groups:
            starts = open_groups.pop()
            if len(starts) == 1:
                continue
            ends = [*(start - 1 for start in starts[1:]), token.start()]
            for start, end in zip(starts, ends):
                # The first alternative loses the "|" after it, and the others the one before.
                left, right = (start, end + 1) if start == starts[0] else (start - 1, end)
                yield pattern[start:end].strip(), pattern[:left] + pattern[right:]


def iter_pattern_replacements(node, is_verbose):
    """Yield (original node, replacement, deleted alternative) for the regex expression `node`."""
    if isinstance(node, (ast.Tuple, ast.List)):  # each element is an alternative
        for element, remaining in zip(node.elts, omit_each_item(node.elts)):
            yield node, replace_fields(node, elts=remaining), ast.unparse(element)
            yield from iter_pattern_replacements(element, is_verbose)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        for alternative, pattern in iter_alternative_deletions(node.value, is_verbose):
            yield node, ast.Constant(pattern), alternative
    elif isinstance(node, ast.JoinedStr):
        fields, template = {}, ""
        for index, part in enumerate(node.values):
            fields[chr(FIELD_CODE_POINT + index)] = part
            template += part.value if isinstance(part, ast.Constant) else list(fields)[-1]
        for alternative, pattern in iter_alternative_deletions(template, is_verbose):
            texts = filter(None, re.split(f"([{''.join(fields)}])", pattern))
            parts = [fields.get(text) or ast.Constant(text) for text in texts]
            yield node, ast.JoinedStr(parts), re.sub(f"[{''.join(fields)}]", "{...}", alternative)


def iter_regex_replacements(node):
    """Delete each alternative, if `node` assigns a regex constant or calls a function of `re`."""
    if isinstance(node, ast.Assign) and re.fullmatch(REGEX_NAME_RE, ast.unparse(node.targets[0])):
        yield from iter_pattern_replacements(node.value, is_verbose=False)
    if isinstance(node, ast.Call) and re.fullmatch(REGEX_FUNCTION_RE, ast.unparse(node.func)):
        is_verbose = bool(re.search(r"\bre\.(X|VERBOSE)\b", ast.unparse(node)))
        yield from iter_pattern_replacements(node.args[0], is_verbose)


def iter_mutants(source, sections):
    """Yield every mutant of `source` in the sections whose titles are in `sections`."""
    tree = ast.parse(source)
    lines = source.splitlines()
    for statement in tree.body:
        titles = re.findall(r"(?m)^# === (\w[\w ]*\w)", "\n".join(lines[: statement.lineno]))
        if titles and titles[-1] in sections:
            for node in iter_runtime_nodes(statement):
                yield from (
                    Mutant(titles[-1], tree, node, replacement)
                    for replacement in iter_replacements(node)
                )
                yield from (
                    Mutant(titles[-1], tree, *fields) for fields in iter_regex_replacements(node)
                )
