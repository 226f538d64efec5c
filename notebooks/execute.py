"""Run notebooks in place, and keep only what a reader needs: python notebooks/execute.py FILE..."""

import sys
from base64 import b64decode, b64encode
from io import BytesIO
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

COLOR_COUNT = 128


def execute_notebook(path: Path) -> None:
    """The file changes only if every cell runs."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(cwd=path.parent, transport_encryption="auto")
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if "image/png" in output.get("data", ()):
                output.data["image/png"] = quantize_png(output.data["image/png"])
    nbformat.write(notebook, path)


def quantize_png(png: str) -> str:
    """Reduce a base64 PNG to `COLOR_COUNT` colors, and about a third of its size."""
    image = Image.open(BytesIO(b64decode(png))).convert("RGB")
    buffer = BytesIO()
    image.quantize(COLOR_COUNT, Image.Quantize.MAXCOVERAGE).save(buffer, "png", optimize=True)
    return b64encode(buffer.getvalue()).decode()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, flush=True)
        execute_notebook(Path(name))
