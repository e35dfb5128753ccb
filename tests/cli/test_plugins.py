"""Plug-ins in the commands."""

import json
import sys
from pathlib import Path

import pytest
import tiny
from mmdet.registry import MODELS

from mmfsod.cli import COMMANDS_WITHOUT_MODELS, build_parser

PLUGIN = """
from mmdet.registry import MODELS
from mmfsod.models.roi_heads.pdc import PDCRoIHead

@MODELS.register_module()
class PluginHead(PDCRoIHead):
    def get_weight(self):
        from plugin_constants import WEIGHT
        return WEIGHT
"""
HEAD = "model.roi_head.type=PluginHead"


def forget_plugin():
    """Return to the state of a new process."""
    MODELS.module_dict.pop("PluginHead", None)
    for name in ("plugin_head", "plugin_constants"):
        sys.modules.pop(name, None)


@pytest.fixture(autouse=True)
def plugin(project, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("plugin_head.py").write_text(PLUGIN)
    Path("plugin_constants.py").write_text("WEIGHT = 1\n")
    yield
    forget_plugin()


def test_parser_commands_with_models_take_custom_imports():
    (commands,) = build_parser()._subparsers._group_actions
    lacking = {
        name for name, parser in commands.choices.items() if "--custom-imports" not in parser.format_help()
    }
    assert lacking == set(COMMANDS_WITHOUT_MODELS)


def test_custom_imports_flag_opens_plugin_model_in_each_command(command):
    flag = ("--custom-imports", "plugin_head")
    command("train", "tiny.py", "--base", "base", "--work-dir", "run", *flag, "--cfg-options", HEAD)
    commands = {
        "run/metrics.json": ["test", "tiny.py", "run"],
        "scored/metrics.json": ["eval", "run", "data/test.json", "--out", "scored"],
        "drawn/predictions.json": ["predict", "run", "data/test0.png", "--out", "drawn"],
        "run/model.onnx": ["export", "run"],
        "run/report.html": ["report", "run"],
    }
    for output, arguments in commands.items():
        forget_plugin()
        if arguments[0] != "report":  # Neither the model file nor the config.json beside it causes an import.
            assert "PluginHead" in command.get_error_message(*arguments)
            assert "plugin_head" not in sys.modules
        command(*arguments, *flag)
        assert Path(output).is_file()
    assert "PluginHead" not in Path("run/report.html").read_text()
    forget_plugin()
    assert "already finished" in command("train", "run/config.json", "--resume").err


@pytest.mark.parametrize(
    "arguments",
    [
        ["configs/listed.py"],
        ["tiny_base.py", "--custom-imports", "configs/plugin_head.py"],
        ["configs/unlisted.py", "--cfg-options", "custom_imports.imports=plugin_head"],
    ],
)
def test_custom_imports_outside_pythonpath_are_found(arguments, command):
    Path("configs").mkdir()
    Path("plugin_head.py").rename("configs/plugin_head.py")
    tiny.write_config(Path("configs/unlisted.py"), _base_="../tiny_base.py")
    imports = dict(imports=["plugin_head"])
    tiny.write_config(Path("configs/listed.py"), _base_="../tiny_base.py", custom_imports=imports)
    command("train", *arguments, "--work-dir", "run", "--cfg-options", HEAD, "schedule.steps=1")
    checksums = json.loads(Path("run/config.json").read_text())["plugin_checksums"]
    assert list(checksums) == ["plugin_constants", "plugin_head"]


@pytest.mark.parametrize(("name", "cause"), [("absent", "No module named"), ("json.py", "Rename the file")])
def test_custom_imports_failure_error_gives_cause(name, cause, command):
    Path("json.py").touch()
    assert cause in command.get_error_message("export", "tuned", "--custom-imports", name)


def test_benchmark_changed_plugin_code_is_noticed(command):
    benchmark = ("benchmark", "tiny.py", "--shots", 1, "--seeds", 0, "--out", "table")
    arguments = (*benchmark, "--custom-imports", "plugin_head", "--cfg-options", f"finetune.{HEAD}")
    command(*arguments)
    Path("plugin_head.py").write_text(f"# A comment.\n{PLUGIN}")
    assert command(*arguments).err.count("already finished") == 2
    forget_plugin()
    Path("plugin_constants.py").write_text("WEIGHT = 2\n")
    # The base stage uses nothing of the plug-in, and stays valid.
    message = command.get_error_message(*arguments)
    assert "1shot_seed0 was started with other plug-in code (plugin_constants)" in message
    assert "already finished" in command(*arguments, "allow_plugin_changes=True").err
