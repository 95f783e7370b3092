"""The package installs from a wheel and from a git URL, and runs outside the checkout."""

import json
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.conftest import ROOT, format_flags, start_python, wait_for_process


def list_package_files(directory):
    paths = (path for path in directory.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(directory) for path in paths if path.is_file()}


def test_every_package_is_listed_in_pyproject():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    modules = (path.relative_to(ROOT) for path in ROOT.glob("robustqa_jax/**/*.py"))
    assert set(listed) == {".".join(path.parent.parts) for path in modules} | {
        "robustqa_jax.configs"
    }


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_runs_outside_the_checkout_without_pytorch(
    tiny_overrides, tmp_path, monkeypatch, origin
):
    def run_command(*command):
        subprocess.run(list(map(str, command)), check=True)

    monkeypatch.chdir(tmp_path)
    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip")
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, source, ignore=ignored)
    if origin == "wheel":
        run_command(*pip, "wheel", "-q", "--no-deps", source)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run_command(*git, *arguments)
        package = f"git+{source.as_uri()}"
    run_command(*pip, "install", "-q", "--no-deps", f"--target={site}", package)
    assert list_package_files(site / "robustqa_jax") >= list_package_files(source / "robustqa_jax")
    shutil.rmtree(source)
    for name in "torch", "transformers":
        (site / f"{name}.py").write_text(f"raise SystemExit('Training must not import {name}.')")

    def run_installed(*flags):
        command = site / "bin" / "robustqa", "--config=reptile", *format_flags(tiny_overrides)
        return wait_for_process(start_python(*command, *flags, PYTHONPATH=str(site)))

    run_installed()
    (results,) = tmp_path.glob("runs/*/results.json")
    assert len(json.loads(results.read_text())["domains"]) == 3  # Those of the packaged sample.
    run_installed("--sweep=inner_steps", "--workdir=sweep")
    assert (tmp_path / "sweep" / "report.html").is_file()
