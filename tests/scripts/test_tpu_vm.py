"""Runs the TPU VM scripts against mock commands, with a local directory as the worker's home."""

import os
import shutil
import subprocess

import pytest

from tests.conftest import ROOT

MOCK_COMMANDS = {
    "gcloud": """
        case $4 in
          scp) test -e "$HOME/agent-keys" && cp "$5" "$HOME" ;;
          ssh) touch "$HOME/.ssh/google_compute_engine"; cd; bash -c "${8#--command=}"$'\\nwait' ;;
        esac""",
    "ssh-agent": 'exec "$@"',
    "ssh-add": 'cp "$1" "$HOME/agent-keys"',
    # As in an externally managed Python, pip only installs into a --target directory.
    "python3": """
        [[ $5 == --target=* ]]
        mkdir -p "${5#--target=}/bin" && cp "$HOME/bin/mock-uv" "${5#--target=}/bin/uv" """,
    "mock-uv": 'echo "$@" >> "$HOME/uv.log"',
    "robustqa": 'printf "%s\\n" "${JAX_COMPILATION_CACHE_DIR-unset}" "$@"',
}


@pytest.fixture
def home(tmp_path):
    for name in "bin", ".ssh", "robustqa-env/bin":
        (tmp_path / name).mkdir(parents=True)
    for name, code in MOCK_COMMANDS.items():
        (tmp_path / "bin" / name).write_text(f"#!/usr/bin/env bash\nset -e\n{code}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    shutil.copy(tmp_path / "bin" / "robustqa", tmp_path / "robustqa-env" / "bin")
    return tmp_path


def run_script(home, name, *flags):
    environment = {"HOME": str(home), "PATH": f"{home}/bin:{os.environ['PATH']}"}
    command = "bash", ROOT / "scripts" / name, "tpu", "zone", *flags
    subprocess.run(command, env=environment, check=True, timeout=60)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="the script archives a git commit")
def test_setup_loads_the_ssh_key_and_installs_the_project_python(home):
    run_script(home, "setup_tpu_vm.sh")
    create, install = (home / "uv.log").read_text().splitlines()
    assert f"--python={(ROOT / '.python-version').read_text().strip()} " in create
    assert install.endswith("/source[tpu]")


@pytest.mark.parametrize(
    ("workdir", "expected_cache"), [("gs://b/my run/", "gs://b/my run/compiled"), ("run", "unset")]
)
def test_run_quotes_flags_and_shares_the_compilation_cache(home, workdir, expected_cache):
    flags = [f"--workdir={workdir}", "--columns=question=It's $5; why?"]
    run_script(home, "run_on_tpu_vm.sh", *flags)
    assert (home / "robustqa.log").read_text().splitlines() == [expected_cache, *flags]
