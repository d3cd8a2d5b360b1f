"""vLLM's launcher."""

import re
from importlib.util import find_spec
from pathlib import Path

from rollout_fleet.launchers.vllm import VllmLauncher
from tests.support.contracts.launcher_contract import LauncherContract


class TestVllmLauncher(LauncherContract):
    launcher = VllmLauncher()

    def test_every_class_that_the_command_names_is_in_the_plugin(self):
        """The modules import vLLM, so they are only read here."""
        named = re.findall(r"=(rollout_fleet\.\S+)\.(\w+)", " ".join(self.command(lora={}).args))

        assert len(named) == 6
        for module, name in named:
            assert f"class {name}:" in Path(find_spec(module).origin).read_text()
