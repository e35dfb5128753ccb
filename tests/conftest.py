import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The directory of public data sets (voc07-mini, coco-mini, shot-lists, bccd, aquarium)."""
    directory = os.environ.get("MMFSOD_TEST_DATA")
    if not directory:
        pytest.skip("MMFSOD_TEST_DATA is not set")
    return Path(directory).resolve()


@pytest.fixture(scope="session", autouse=True)
def private_feature_cache(tmp_path_factory):
    os.environ["MMFSOD_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    torch.backends.cudnn.allow_tf32 = False  # It keeps three digits, too few to compare two computations.
    return torch.device(request.param)


class Command:
    """Runs `mmfsod` in this process."""

    def __init__(self, capfd):
        self.capfd = capfd

    def __call__(self, *arguments, status=0):
        from mmfsod.cli import main

        self.capfd.readouterr()
        code = main([str(argument) for argument in arguments])
        output = self.capfd.readouterr()
        assert code == status, output.err
        return output

    def get_error_message(self, *arguments):
        """Run a command that must fail, and return its single, short error message."""
        log = self(*arguments, status=1).err
        _, message = log.split("mmfsod: error: ")
        assert "Traceback" not in log and len(message) < 600, log
        return message


@pytest.fixture
def command(capfd):
    return Command(capfd)


@pytest.fixture(scope="session")
def tiny_project(tmp_path_factory):
    """The directory of `tiny.write_project`, with finished runs in base/ and tuned/. Leave it unchanged."""
    import tiny

    from mmfsod.cli import main

    directory = tiny.write_project(tmp_path_factory.mktemp("tiny"))
    base, tuned = str(directory / "base"), str(directory / "tuned")
    assert main(["train", str(directory / "tiny_base.py"), "--work-dir", base]) == 0
    assert main(["train", str(directory / "tiny.py"), "--base", base, "--work-dir", tuned]) == 0
    return directory


@pytest.fixture
def project(tiny_project, tmp_path, monkeypatch):
    """A copy of the tiny project as the current directory. Its data is shared, without --data-root."""
    shutil.copytree(tiny_project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path
