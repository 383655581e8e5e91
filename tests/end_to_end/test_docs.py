"""Runs the code of the README and of the manual's tutorials as a reader would: pasted, in order.

The servers use their default ports on loopback. Every other test picks free ones.
"""

import contextlib
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
_PATIENCE_SECONDS = 1200


def commands_of(page):
    """One command for each shell block, and one for Python blocks that follow each other."""
    blocks = re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", (ROOT / page).read_text())
    for language, group in itertools.groupby(blocks, key=lambda block: block[0]):
        codes = [code for _, code in group]
        if language == "python":
            yield [sys.executable, "-c", "\n".join(codes)]
        else:
            # The package is installed already, and `make test` would run the tests again.
            yield from (["bash", "-ec", re.sub(r"(?m)^(pip|make) .*\n", "", code)] for code in codes)


def kill_group(process):
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def follow(page, folder, ports):
    """Run the page in the empty folder, and return all that it printed."""
    for port in ports:
        # If another program has the port, this fails before the page's requests could reach that program.
        socket.create_server(("127.0.0.1", port)).close()
    shutil.copy(ROOT / "README.md", folder)
    with contextlib.ExitStack() as stack:
        # TorchServe keeps its pid file and its sockets there, and a socket's path must be short.
        temporary = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        environment = {
            **os.environ,
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
            "TMPDIR": str(temporary),
            "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}",
        }
        # Not a pipe, which a server in the background would keep open.
        log = temporary / "printed.log"
        output = stack.enter_context(log.open("ab"))
        for command in commands_of(page):
            process = subprocess.Popen(
                command,
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            stack.callback(kill_group, process)
            status = process.wait(_PATIENCE_SECONDS)
            assert status == 0, f"{command[-1]}\n{log.read_text(errors='replace')[-5000:]}"
        return log.read_text(errors="replace")


def test_the_readme(tmp_path):
    printed = follow("README.md", tmp_path, ports=[8000])
    assert {path.name for path in tmp_path.glob("*.trtq")} == {"model.trtq", "m.trtq"}
    assert "Paris" in printed
    assert '"text_completion"' in printed


def test_migrating(tmp_path):
    assert "Verification passed" in follow("docs/migrating.md", tmp_path, ports=[])


def test_getting_started(tmp_path):
    printed = follow("docs/getting-started.md", tmp_path, ports=[7070, 7071, 8080, 8081, 8082])
    assert "Verification passed" in printed
    assert '"sentence_embedding":' in printed
