"""What each rank's process runs: the user's script, with its error recorded for the launcher, not printed.

It is started by path and imports the standard library only, so the script is the first to import torch.
"""

import json
import os
import pathlib
import runpy
import signal
import sys
import threading
import time
import traceback

# Time for a rank that must stop to run its `finally` blocks and signal handlers.
GRACE_SECONDS = 5


def error_path(folder: str, rank: int) -> pathlib.Path:
    return pathlib.Path(folder, f"error-{rank}.json")


def _record(folder: str, text: str) -> None:
    path = error_path(folder, int(os.environ["RANK"]))
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps({"time": time.time(), "text": text}))
    unfinished.replace(path)
    # A stuck thread or process group can keep the interpreter from exiting, and the job from ending.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(GRACE_SECONDS)


def _describe(error: BaseException) -> str:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename in (__file__, runpy.run_path.__code__.co_filename):
        frames = frames.tb_next
    return "raised:\n" + "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _exit_with_launcher(launcher_pid: int) -> None:
    while os.getppid() == launcher_pid:
        time.sleep(0.5)
    os.killpg(os.getpid(), signal.SIGKILL)


def _run(kind: str, script: str) -> None:
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
        runpy.run_path(os.path.abspath(script), run_name="__main__")


def main() -> None:
    folder, launcher_pid, kind, *sys.argv = sys.argv[1:]
    threading.Thread(target=_exit_with_launcher, args=(int(launcher_pid),), daemon=True).start()
    pid = os.getpid()
    try:
        _run(kind, sys.argv[0])
    except BaseException as error:
        forked = os.getpid() != pid
        if forked or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        if not isinstance(error, SystemExit):
            _record(folder, _describe(error))
        elif isinstance(error.code, int):
            _record(folder, f"exited with status {error.code}")
            raise
        else:
            _record(folder, f"exited: {error.code}")
        sys.exit(1)


if __name__ == "__main__":
    main()
