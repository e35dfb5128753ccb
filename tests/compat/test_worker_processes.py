import subprocess
import sys

import pytest
import tiny

SCRIPT = """
print("script started", flush=True)
from mmfsod.compat import worker_processes
worker_processes.START_METHOD = {start_method!r}
from mmfsod import FewShotDetector
FewShotDetector.fit("data/train.json", "workers", recipe="tiny.py", base="base",
    overrides={{"batch.workers": 1}})
"""


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_fit_with_worker_in_unguarded_script_runs_once_with_same_weights(project, command, start_method):
    (project / "script.py").write_text(SCRIPT.format(start_method=start_method))
    result = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("script started") == 1
    command("fit", "data/train.json", "--out", "inline", "--recipe", "tiny.py", "--base", "base")
    tiny.assert_same_weights("workers", "inline", tolerance=1e-5)
