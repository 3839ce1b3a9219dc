"""Starts SGLang, in its own environment, with its key taken from a variable: any user can read a command line."""

import os
import runpy
import sys

if __name__ == "__main__":
    key = os.environ["ARCHSPAN_SERVER_KEY"]
    sys.argv += [f"--api-key={key}", f"--admin-api-key={key}"]
    runpy.run_module("sglang.launch_server", run_name="__main__")
