"""What a source file imports from outside the agent, and what a list of requirements asks for."""

import ast
import re
import sys
from collections.abc import Collection, Iterator
from posixpath import basename, dirname, join

from strop.core.agent.snapshot import File
from strop.core.guard.kinds import formats
from strop.core.guard.kinds.text import text_of
from strop.core.values import Json, as_text
from strop.errors import InputError

PYTHON = (".py", ".pyw")
JAVASCRIPT = (".js", ".mjs", ".cjs", ".jsx", ".ts", ".mts", ".cts", ".tsx")

_NODE = re.compile(
    "assert|async_hooks|buffer|child_process|cluster|console|constants|crypto|dgram|diagnostics_channel|dns|domain"
    "|events|fs|http|http2|https|inspector|module|net|os|path|perf_hooks|process|punycode|querystring|readline|repl"
    "|stream|string_decoder|timers|tls|tty|url|util|v8|vm|wasi|worker_threads|zlib"
)
# Comments and other strings are matched too, so that an import inside one is passed over.
_JS_IMPORT = re.compile(
    r"""(?<![\w.$])(?:from\s*|import\s*|(?:import|require)\s*\(\s*)["'`]([^"'`\s]+)["'`]"""
    r"""|//[^\n]*|/\*.*?(?:\*/|\Z)|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'""",
    re.DOTALL,
)
_REQUIREMENTS = re.compile(r"(?:^|/)(?:[\w.-]*requirements[^/]*|requirements/[^/]+)\.(?:txt|in)$")
_TABLES = re.compile(r".*dependencies|dependency-groups|requires|overrides|resolutions|sources?|index", re.I)
_PACKAGE = re.compile(r"@?\w[\w./-]*+(?!\+|:)")


def imports(file: File | None, path: str) -> set[str]:
    """Top-level names, without the language's own library and relative imports."""
    if path.endswith(PYTHON):
        return {name.partition(".")[0] for name in _python_imports(file)} - {"", "strop", *sys.stdlib_module_names}
    if not path.endswith(JAVASCRIPT):
        return set()
    named = [name for name in _JS_IMPORT.findall(text_of(file)) if name]
    outside = [name for name in named if not name.startswith((".", "/", "#", "@/", "~/", "node:"))]
    packages = {name if ":" in name else "/".join(name.split("/")[: 1 + name.startswith("@")]) for name in outside}
    return {name for name in packages if not _NODE.fullmatch(name)}


def _python_imports(file: File | None) -> Iterator[str]:
    try:
        tree = ast.parse(file.content if file else "")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        # Perhaps written for a newer Python than this one.
        yield from re.findall(r"^[ \t]*(?:import|from)[ \t]+(\w+)", text_of(file), re.MULTILINE)
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=str(module), level=0):
                yield module
            case ast.Call(
                ast.Name("__import__" | "import_module") | ast.Attribute(attr="import_module"),
                [ast.Constant(str(module)), *_],
            ):
                yield module


def is_local(module: str, paths: Collection[str], importers: Collection[str]) -> bool:
    """Whether Python would find the module in the agent's folder, or beside one of the importing files."""
    stems = {join(root, module) for root in ("", "src", *map(dirname, importers))}
    packages = tuple(f"{stem}/" for stem in stems)
    return any(path.endswith(PYTHON) and (path[:-3] in stems or path.startswith(packages)) for path in paths)


def requirements(file: File | None, path: str) -> set[tuple[str, str]]:
    """Each as its package's name and all that is said of it. An option, such as an index, is its own name."""
    if file and _REQUIREMENTS.search(path):
        lines = re.sub(r"(?:^|\s)#.*|--hash[= ]\S+", "", text_of(file).replace("\\\n", " "), flags=re.MULTILINE)
        return {_requirement(line.strip()) for line in lines.split("\n") if line.strip()}
    if file and basename(path) in ("pyproject.toml", "package.json"):
        try:
            return set(_declared(formats.load(file, path), inside=False))
        except InputError:
            return set()
    return set()


def _declared(value: Json, *, inside: bool) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            if inside and isinstance(item, str):
                yield normal(key), item
            elif inside and isinstance(item, dict):
                yield normal(key), as_text(item)
            else:
                yield from _declared(item, inside=inside or bool(_TABLES.fullmatch(key)))
    elif isinstance(value, list) and inside:
        yield from (_requirement(as_text(item)) for item in value)


def _requirement(line: str) -> tuple[str, str]:
    found = _PACKAGE.match(line)
    return (normal(found[0]), "".join(line[found.end() :].split())) if found else (line, "")


def normal(package: str) -> str:
    return re.sub(r"[-_.]+", "-", package).lower()
