import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from devices import GPU_BACKENDS, usable

HERE = Path(__file__).parent


@dataclass
class Site:
    """A folder that packages are installed into, with no network, and that only other processes see."""

    folder: Path

    def run(self, *arguments, cwd=None, status=0):
        path = os.pathsep.join(map(str, [self.folder, HERE, HERE.parent / "support"]))
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd or self.folder,
            env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def install(self, *projects):
        offline = "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"
        self.run("-m", "pip", "install", *offline, "--target", self.folder, *projects)

    def passes(self, project, backend, subjects=()):
        """How many of a project's own tests pass. None may fail or be skipped."""
        flags = [f"--infer-backend={backend}", *(f"--infer-subject={name}" for name in subjects)]
        if backend in GPU_BACKENDS:
            with usable(backend):
                flags += ["-p", "any_cuda"] if backend == "cuda" else []
        report = self.run("-m", "pytest", "-q", "-p", "no:cacheprovider", *flags, cwd=project)
        summary = re.fullmatch(r"(\d+) passed in .*", report.splitlines()[-1])
        assert summary, report
        return int(summary[1])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("site"))
