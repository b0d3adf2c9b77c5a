"""The worker's side of the harness: python -m pipeline.measure.worker JOB REPLY."""

import atexit
import gc
import json
import os
import pkgutil
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from pipeline.errors import BadInput, LayerlabError, debugging
from pipeline.measure import watchdog


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    job, reply = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
    watchdog.start(reply.parent, job["timeout_s"])
    sys.path.append(str(Path.cwd()))  # for users' own modules; last, so that they hide nothing
    partial = reply.with_suffix(".partial")
    partial.write_text(json.dumps(_attempt(job)))
    partial.replace(reply)
    gc.freeze()  # skips a last collection over all of torch's objects
    if job["timeout_s"]:  # a thread that the user's code left running must not hold the exit up
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)


def _attempt(job: dict[str, Any]) -> dict[str, Any]:
    try:
        gc.disable()  # importing torch makes no garbage, and would be interrupted many times to look for some
        task = pkgutil.resolve_name(job["task"])
        gc.enable()
        return {"result": task(**job["args"])}
    except Exception as error:
        if debugging():
            traceback.print_exc()
        if isinstance(error, LayerlabError):
            return {"error": str(error), "bad_input": isinstance(error, BadInput)}
        message = f"{type(error).__name__}: {str(error).strip()} (LAYERLAB_DEBUG=1 shows the traceback)"
        return {"error": message, "bad_input": False}


def _end_with_parent() -> None:
    """A worker that outlived a killed parent would disturb the next timing."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main()
