"""The commands of docs/first-steps.md, over a link that reorders and loses packets.

The install is left out, and the loop of downloads is cut short. `make test-capture` runs this.
"""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from support import require_programs, require_root, wait_until
from warpbench.linkspec import LinkSpec
from warpbench.proxy_process import installed_script
from warpbench.testbed import SERVER_ADDRESS, SITE_ADDRESS, Testbed

PAGE = Path(__file__).parents[2] / "docs/first-steps.md"
LINK = {"rate": 30, "rtt": 30, "jitter": 5, "reorder": 1, "loss": 1}


class Reader:
    """Types each command into a shell, and leaves running what the page leaves running."""

    def __init__(self, testbed, directory):
        self.host, self._far_host, self._directory = testbed.client, testbed.server, directory
        self._steps = PAGE.read_text().split("\n## ")[2:]
        self._path = f"{Path(installed_script('warpproxy')).parent}:{os.environ['PATH']}"
        self._proxy = None

    def follow(self, heading, repeats=40):
        """The next step, which must have this heading. Returns what its last command printed."""
        step, output = self._steps.pop(0), ""
        assert heading in step.partition("\n")[0]
        for command in self._commands(step):
            if command.startswith("iperf3 -s"):
                self._start(self._far_host, f"{command} --forceflush", "listening")
            elif command.startswith("warpproxy run"):
                self._proxy = self._start(self.host, command, "ready")
            else:
                output = self.type(command.replace("seq 40", f"seq {repeats}"))
        return output

    def type(self, command):
        output = self.host.run(["env", f"PATH={self._path}", "bash", "-ec", command], timeout_s=400)
        print(f"$ {command}\n{output}")
        return output

    def press_ctrl_c(self):
        self._proxy.send_signal(signal.SIGINT)
        assert self._proxy.wait(40) == 0

    def commands_left(self):
        return [command for step in self._steps for command in self._commands(step)]

    def _commands(self, step):
        lines = "".join(re.findall(r"```sh\n(.*?)```", step, re.S)).splitlines()
        return [line.removeprefix("sudo ").replace("10.20.0.7", SERVER_ADDRESS) for line in lines]

    def _start(self, host, command, sign):
        log = self._directory / f"{len(self._steps)}.log"
        with log.open("w") as file:
            words = ["env", f"PATH={self._path}", "bash", "-c", f"exec {command}"]
            process = host.spawn(words, stdout=file, stderr=subprocess.STDOUT)
        wait_until(lambda: sign in log.read_text() or process.poll() is not None, 60)
        assert process.poll() is None, log.read_text()
        return process


@pytest.mark.timeout(900)
def test_the_page_leads_to_a_measured_gain_and_leaves_nothing_behind(own_namespace, tmp_path):
    require_root()
    require_programs("iperf3", "nft", "tc")
    with Testbed(LinkSpec.parse(LINK)) as testbed:
        # The usual default, whatever this machine's is.
        testbed.client.ip(f"route change default via {SITE_ADDRESS} congctl cubic")
        testbed.link.start()
        reader = Reader(testbed, tmp_path)
        kernel_state = "nft list ruleset; tc qdisc show"
        before = reader.type(kernel_state)

        reader.follow("Start a test server")
        assert reader.follow("Check this host").startswith("ok")
        advice = reader.follow("Look at the link")
        assert f"{SERVER_ADDRESS} (download)" in advice
        assert re.search(rf"{SERVER_ADDRESS} \(upload\).* would help", advice)
        reader.press_ctrl_c()

        assert reader.follow("Measure uploads").startswith("Faster")
        table = reader.follow("Measure downloads", repeats=16)
        assert re.search(r"^download .* [1-9]\d* \+ [1-9]\d* ", table, re.M)
        reader.press_ctrl_c()

        assert reader.type(kernel_state) == before
        assert reader.commands_left() == []
