"""Starts real servers on loopback, for the tests in real/ and the benchmark."""

import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

from installers import CACHE, find_tool
from project import ROOT

WEIGHTS_PATH = CACHE.parent / "model/smollm2.gguf"  # tests/with-model installs it
CHAT_TEMPLATE = (
    'TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}'
    '<|im_start|>assistant\n"""\n'
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(command, port, env, log_file=None):
    """Start `command`, wait up to 120 s for it to listen on `port`, and yield its base URL."""
    socket.create_server(("127.0.0.1", port)).close()  # raises if another server has the port
    arguments = list(map(str, command))
    env = {**os.environ, **env}
    with subprocess.Popen(arguments, env=env, stdout=log_file, stderr=log_file) as process:
        try:
            for _ in range(1200):
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.terminate()


@contextmanager
def run_ollama(home, port, modelfiles):
    """Serve WEIGHTS_PATH under each name in `modelfiles`, with that Modelfile text.

    The debug log is written to home / "ollama.log".
    """
    subprocess.run([ROOT / "tests/with-model", "true"], check=True)
    executable = find_tool("ollama")
    env = {
        "HOME": str(home),
        "OLLAMA_HOST": f"127.0.0.1:{port}",
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_DEBUG": "1",
    }
    with (
        open(home / "ollama.log", "wb") as log_file,
        run_server([executable, "serve"], port, env, log_file) as url,
    ):
        for name, text in modelfiles.items():
            (home / name).write_text(f"FROM {WEIGHTS_PATH}\n{text}\n")
            command = [executable, "create", name, "-f", home / name]
            subprocess.run(command, env=env, check=True, capture_output=True)
        yield url
