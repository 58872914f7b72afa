"""Install from a built wheel and from a git URL, and run the README's example on each."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
CHECK = "assert tp.__file__.startswith(os.environ['PYTHONPATH']) and rate.grad != 0"


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "-q", *arguments, "--no-deps"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pip("wheel", ROOT, "--wheel-dir", folder)
        for k, source in enumerate([next(Path(folder).glob("*.whl")), f"git+{ROOT.as_uri()}"]):
            pip("install", source, "--target", target := f"{folder}/{k}")
            script = [sys.executable, "-c", f"import os\n{EXAMPLE}{CHECK}"]
            subprocess.run(script, cwd=folder, env=os.environ | {"PYTHONPATH": target}, check=True)
