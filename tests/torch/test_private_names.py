"""A new release of PyTorch is mended in one module. This needs no PyTorch."""

import ast
import re

from tests.support import jobs

PACKAGE = jobs.ROOT / "mpicoll"
PRIVATE = re.compile(r"\._[a-zA-Z]")


def _dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom | ast.Import):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (module + alias.name for alias in node.names)


def test_no_other_module_reaches_into_pytorch():
    paths = [path for path in (PACKAGE / "_torch").rglob("*.py") if path.name != "private.py"]
    names = {name for path in paths for name in _dotted_names(path)}
    assert "torch.from_numpy" in names
    theirs = ("torch.", "dist.", "distributed_c10d.", "forward_ad.", "fx.", "_aten.", "tensor.")
    assert {name for name in names if name.startswith(theirs) and PRIVATE.search(name)} == set()
