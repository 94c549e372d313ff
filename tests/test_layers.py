import ast
import subprocess
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

import cleanstop

PACKAGE = Path(cleanstop.__file__).parent
FLOORS = [
    {"_core"},
    {"_retry"},
    {"_guards"},
    {"_disk"},
    {"_formats"},
    {"_stores"},
    {"_temp"},
    {"fs"},
    {"_transfer"},
    {"_cache"},
    {"_bulk"},
    {"_datasets"},
    {"_checkpoints"},
    {"hub"},
    {"mds", "sync", "testing"},
    {"compat", "integrations"},
    {"_cli"},
    {"__init__", "__main__"},
]
FLOOR = {name: number for number, names in enumerate(FLOORS) for name in names}
HEAVY = {"aiohttp", "boto3", "click", "fsspec", "httpcore", "httpx", "httpx2", "botocore", "pycurl", "ray", "tqdm"}


def imported_layers(source, package):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            top, layer, *_ = [*name.split("."), ""]
            if top == "cleanstop":
                yield layer if layer in FLOOR else "__init__"


def forbidden_imports(path, source):
    own = path.parts[0].removesuffix(".py")
    assert own in FLOOR, f"{own} has no floor: add it to FLOORS"
    allowed = {own} | {name for name in FLOOR if FLOOR[name] < FLOOR[own]}
    if FLOOR[own] > FLOOR["_transfer"]:
        allowed.add("__init__")  # the upper floors may use the public names, as a user would
    return set(imported_layers(source, ".".join(["cleanstop", *path.parts[:-1]]))) - allowed


def test_no_layer_imports_from_above():
    found = {
        str(path): forbidden_imports(path.relative_to(PACKAGE), path.read_text(encoding="utf-8"))
        for path in PACKAGE.rglob("*.py")
    }
    assert found
    assert {name: layers for name, layers in found.items() if layers} == {}


@pytest.mark.parametrize(
    "source",
    [
        "from .._temp import atomic_write",
        "from .. import _temp",
        "from cleanstop import atomic_write",
        "def late():\n    import cleanstop._transfer.planning.plan",
    ],
)
def test_an_import_from_above_is_seen(source):
    assert forbidden_imports(Path("_disk/example.py"), source)


def imported_names(path, source):
    """The dotted names that a file imports anywhere in it, or reaches as `cleanstop.name`, each with its local name."""
    package = ".".join(["cleanstop", *path.parts[:-1]])
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from ((alias.name, alias.asname) for alias in aliases)
            case ast.ImportFrom(names=aliases):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from ((f"{module}.{alias.name}", alias.asname or alias.name) for alias in aliases)
            case ast.Attribute(value=ast.Name(id="cleanstop")):
                yield ast.unparse(node), None


def import_graph(sources):
    """For each module, those that it imports. A name that a package only exports counts as its home."""
    imports = {}
    exported = {}
    for path, source in sources.items():
        module = ".".join(["cleanstop", *path.with_suffix("").parts]).removesuffix(".__init__")
        names = list(imported_names(path, source))
        imports[module] = [name for name, _ in names]
        if path.name == "__init__.py":
            exported |= {f"{module}.{local}": name for name, local in names if name != f"{module}.{local}"}
            if not any(isinstance(node, ast.ClassDef | ast.FunctionDef) for node in ast.parse(source).body):
                imports[module] = []

    def home(name):
        while name in exported:
            name = exported[name]
        return name if name in imports else name.rpartition(".")[0]

    return {module: {home(name) for name in names} & imports.keys() for module, names in imports.items()}


def find_circle(sources):
    """Modules that import each other in a circle."""
    graph = import_graph(sources)
    for start in graph.keys() - {"cleanstop"}:
        trails = [[start]]
        seen = set()
        for trail in trails:
            following = graph[trail[-1]]
            if start in following:
                return [*trail, start]
            trails += [[*trail, module] for module in following - seen]
            seen |= following
    return None


def test_no_files_import_each_other_in_a_circle():
    sources = {path.relative_to(PACKAGE): path.read_bytes() for path in PACKAGE.rglob("*.py")}
    assert find_circle(sources) is None


@pytest.mark.parametrize(
    "source",
    [
        "from .a import A",
        "from . import a",
        "import cleanstop.a",
        "def late():\n    from .a import A",
        "if TYPE_CHECKING:\n    from .a import A",
        "from cleanstop import A",
        "import cleanstop\ncleanstop.A()",
    ],
)
def test_each_way_to_close_a_circle_is_seen(source):
    sources = {Path("__init__.py"): "from .a import A\nfrom .b import B", Path("a.py"): "from .b import B"}
    assert find_circle(sources | {Path("b.py"): "import cleanstop"}) is None
    assert set(find_circle(sources | {Path("b.py"): source})) == {"cleanstop.a", "cleanstop.b"}


def test_importing_the_package_loads_no_http_cloud_or_cli_library():
    command = [sys.executable, "-c", "import sys, cleanstop; print(*sys.modules)"]
    loaded = set(subprocess.run(command, check=True, capture_output=True, text=True).stdout.split())
    assert "cleanstop" in loaded
    assert not loaded & HEAVY


def test_importing_the_package_loads_only_what_retrying_needs():
    command = [sys.executable, "-c", "import sys, cleanstop; print(*sys.modules)"]
    loaded = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert {name.split(".")[1] for name in loaded if name.startswith("cleanstop.")} == {"_core", "_retry"}
    assert "cleanstop._retry.budget" not in loaded


def test_the_guards_load_no_optional_library():
    code = "import sys; from cleanstop import RateLimiter, CircuitBreaker, Bulkhead, keyed; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not set(loaded) & (HEAVY | {"redis"})
