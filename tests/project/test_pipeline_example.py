import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/document_pipeline.py"


def test_the_document_pipeline_runs_again_from_the_cache(coatcheck_client):
    assert subprocess.check_output([sys.executable, EXAMPLE], text=True).splitlines() == [
        "first run: no report: ['unreadable-page']; 4 steps ran",
        "second run: 3 pages, 360,006 words, most often 'the'; 2 steps ran",
        "third run: 3 pages, 360,006 words, most often 'the'; 0 steps ran",
    ]
