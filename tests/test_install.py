"""The package works once installed, away from the checkout."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import TARGET, reference

ROOT = Path(__file__).parents[1]


def run(*command, cwd, env=None):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(project):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", "dist", ".", cwd=project)
    [built] = (project / "dist").glob("*.whl")
    return built


def git_url(project):
    """Of a new repository, so that uncommitted work is tested too."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Snapshot"]):
        run(*git, *arguments, cwd=project, env=env)
    return f"git+{project.as_uri()}"


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_installed_command_generates(tmp_path):
    project, site, elsewhere = tmp_path / "project", tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(ROOT / "src", project / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    elsewhere.mkdir()
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target"]
    run(*install, tmp_path / "from-git", git_url(project), cwd=elsewhere)
    run(*install, site, wheel(project), cwd=elsewhere)
    for part in "treedraft", "bin":
        assert contents(tmp_path / "from-git" / part) == contents(site / part)
    shutil.rmtree(project)
    assert (site / "treedraft" / "py.typed").is_file()
    assert not list(site.rglob("*.pyc"))

    case = reference("qwen3")["cases"][0]
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    command = [site / "bin" / "treedraft", "generate", TARGET, case["messages"][0]["content"]]
    flags = ["--temperature=0", "--device=cpu", "--max-requests=2", "--kv-cache-tokens=2048"]
    env |= {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert run(*command, *flags, cwd=elsewhere, env=env) == case["text"] + "\n"
    # Python leaves bytecode beside what it imports, so this shows which copy ran.
    assert {"app", "llm", "engine"} <= {path.name.split(".")[0] for path in (site / "treedraft").rglob("*.pyc")}
    [compiled] = tmp_path.glob("cache/treedraft/*.so")
    assert ctypes.CDLL(compiled).multiply  # so the C sources came along
