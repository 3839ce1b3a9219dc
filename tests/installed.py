"""Installs the committed project with pip, and runs every command of the README and the tutorial outside the checkout.

It installs from a wheel and then from a git URL, with the newest dependencies that pyproject.toml allows.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/tutorial.md")
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def install(source, venv, scratch):
    pip, url = [venv / "bin/python", "-m", "pip", "--quiet"], f"git+{ROOT.as_uri()}"
    subprocess.run([*pip, "uninstall", "--yes", "archspan"], check=True)
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", scratch, url], check=True)
    subprocess.run([*pip, "install", next(scratch.glob("*.whl")) if source == "wheel" else url], check=True)


def run_page(page, venv, folder):
    """Gives how many of its commands failed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{venv / 'bin'}{os.pathsep}{environment['PATH']}"
    commands = []
    for language, text in BLOCK.findall((ROOT / page).read_text()):
        if language == "python":
            commands.append(["python", "-c", text])
        else:
            commands += [["bash", "-c", line] for line in text.splitlines() if not line.startswith("pip ")]
    failed = 0
    for command in commands:
        if command[-1].startswith("cd "):
            folder /= command[-1].removeprefix("cd ")
            continue
        started = time.monotonic()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        print(f"{time.monotonic() - started:6.1f} s  {command[-1].splitlines()[0]}", flush=True)
        if done.returncode:
            print(f"FAILED with {done.returncode}:\n{done.stdout}{done.stderr}")
            failed += 1
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", choices=["wheel", "git"], help="by default both")
    parser.add_argument("--venv", type=Path, help="one to use again; by default a new one")
    options = parser.parse_args()
    failed = 0
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        venv = (options.venv or scratch / "venv").absolute()
        if not venv.exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        for source in [options.source] if options.source else ["wheel", "git"]:
            install(source, venv, scratch)
            for page in PAGES:
                print(f"{page}, from the {source}")
                failed += run_page(page, venv, Path(tempfile.mkdtemp(dir=scratch)))
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
