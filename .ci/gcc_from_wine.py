"""Lets a Python under Wine use Linux's MinGW-w64 compiler: gcc_from_wine.py COMPILER ARGUMENT ...

Wine can start a Linux program but cannot wait for it, so its output and status come back in files.
"""

import _winapi
import os
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path
from subprocess import STARTUPINFO

DRIVES = {"c": f"{os.environ['WINEPREFIX']}/drive_c/", "z": "/"}


def linux_form(argument: object) -> str:
    text = str(argument).replace("\\", "/")
    return re.sub(r"(?i)([cz]):/", lambda match: DRIVES[match[1].lower()], text)


def quoted(*arguments: object) -> str:
    return shlex.join(map(linux_form, arguments))


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    script, output, status = (Path(folder, name) for name in ("script", "output", "status"))
    command = f"cd {quoted(Path.cwd())} && TMPDIR={quoted(folder)} {quoted(*sys.argv[1:])}"
    script.write_bytes(f"{command} >{quoted(output)} 2>&1; echo $? >{quoted(status)}".encode())
    shell = f'Z:/bin/sh "{linux_form(script)}"'  # Popen would fail for want of a handle
    _winapi.CreateProcess(None, shell, None, None, False, 0, None, None, STARTUPINFO())
    while not (status.exists() and status.read_text()):
        time.sleep(0.05)
    sys.stdout.buffer.write(output.read_bytes())
    sys.exit(int(status.read_text()))
