"""Imports follow the layers, form no cycle and have no side effects."""

import ast
import graphlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bayesq

ROOT = Path(bayesq.__file__).parent
BASE_MODULES = ("errors", "formatting", "lazy_imports", "validation", "serialization", "parallel")
LAYERS = (
    "linalg",
    "symbolic",
    "domains",
    "likelihoods",
    "model",
    "specification",
    "posterior",
    "inference.exact",
    "inference.laplace",
    "inference.modes",
    "inference.sampling",
    "inference.pymc",
    "inference",
    "decisions",
    "regression",
    "analysis",
    "plots",
    "estimator",
)
ALLOWED_IMPORTS = (
    dict.fromkeys(BASE_MODULES, ())
    | {layer: LAYERS[:index] for index, layer in enumerate(LAYERS)}
    | {"likelihoods": ("linalg", "symbolic"), "datasets": ("domains", "specification")}
)
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text(encoding="utf-8")
    )
    for path in ROOT.rglob("*.py")
}


def find_imported_modules(tree):
    """The package's modules that ``tree`` imports, in functions and for typing too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "Imports must be absolute."
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for name in names:
            package, _, module = name.partition(".")
            if package == "bayesq":
                yield module if module in SOURCES else module.rpartition(".")[0] or "__init__"


def get_layer(module):
    layers = [layer for layer in ALLOWED_IMPORTS if f"{module}.".startswith(f"{layer}.")]
    return max(layers, key=len, default=module)


IMPORTS = {module: set(find_imported_modules(tree)) for module, tree in SOURCES.items()}


def test_imports_follow_the_layers():
    violations = [
        f"{module} imports {imported}"
        for module, imports in IMPORTS.items()
        if (layer := get_layer(module)) not in ("__init__", "__main__")
        for imported in sorted(imports)
        if get_layer(imported) not in (layer, *BASE_MODULES, *ALLOWED_IMPORTS[layer])
    ]
    assert len(IMPORTS) > len(LAYERS)
    assert not violations, "\n".join(violations)


def test_imports_form_no_cycle():
    order = list(graphlib.TopologicalSorter(IMPORTS).static_order())
    assert order.index("linalg.rows") < order.index("__init__")


def test_linear_algebra_does_not_import_pytensor():
    imports = [
        ast.unparse(node)
        for module, tree in SOURCES.items()
        if get_layer(module) == "linalg"
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports
    assert not [line for line in imports if "pytensor" in line or "pymc" in line]


def run_script(script, **options):
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stderr


CLOSED_FORM_SCRIPT = """
import sys
import bayesq as bq
prior = bq.matern(1, 3).around(-1) | bq.matern(1, 3).around(1)
problem = bq.Problem(bq.Grid(x=range(20)), prior, bq.value([2, 9]).observed([1, 0], noise=0.3))
belief = bq.sample(problem)
assert belief.method == "exact" and belief.sd().min() > 0 and belief.weights.size == 2
bq.decide(belief, bq.Decision(bq.value(), bq.losses.Pinball(0.9), noise=0.3))
"""


@pytest.mark.slow
def test_a_closed_form_problem_imports_no_sampling_or_plotting_library():
    libraries = {"pymc", "nutpie", "arviz_stats", "scipy.stats", "matplotlib", "sklearn"}
    run_script(f"{CLOSED_FORM_SCRIPT}assert not (found := {libraries} & set(sys.modules)), found")


@pytest.mark.slow
def test_pymc_can_be_imported_after_a_graph_is_compiled():
    run_script(
        f"{CLOSED_FORM_SCRIPT}belief.mean(bq.value(0).exp().apply(lambda x: 2 * x))\n"
        "assert 'pymc' not in sys.modules\nimport pymc"
    )


@pytest.mark.slow
def test_a_closed_form_problem_runs_without_a_writable_cache(tmp_path):
    """Files block the cache directories, since permissions do not bind the superuser."""
    package = shutil.copytree(
        ROOT, tmp_path / "bayesq", ignore=shutil.ignore_patterns("__pycache__")
    )
    for initializer in package.rglob("__init__.py"):
        initializer.with_name("__pycache__").touch()
    (home := tmp_path / "home").touch()
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(home))
    script = f"{CLOSED_FORM_SCRIPT}assert bq.__path__ == [{str(package)!r}]"
    run_script(script, cwd=tmp_path, env=os.environ | variables | {"PYTENSOR_FLAGS": ""})


@pytest.mark.slow
def test_plots_keep_the_settings_of_matplotlib():
    run_script("""
import matplotlib
def get_settings():  # reading the backend would load pyplot
    return {key: matplotlib.rcParams[key] for key in matplotlib.rcParams if key != "backend"}
before = get_settings()
import bayesq
assert bayesq.plots.belief and bayesq.ConceptRegressor and "plots" in dir(bayesq)
assert before == get_settings()
""")
