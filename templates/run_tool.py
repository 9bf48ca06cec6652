"""Run a tool's Python code inside the sandbox. Read its arguments from stdin and write its result to stdout."""

import json
import os
import runpy
import sys

result_stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
os.dup2(2, 1)  # redirect stdout to stderr, so that printed text is not part of the result
sys.path[0] = os.getcwd()
result = runpy.run_path(sys.argv[1])["run"](json.load(sys.stdin))
with result_stream:
    result_stream.write(result if isinstance(result, str) else json.dumps(result, default=str))
