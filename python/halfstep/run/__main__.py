"""usage: python -m halfstep.run COMMAND [ARGUMENT...]

Runs a command with halfstep's optimizers registered in transformers and timm, so that names such as
halfstep_adamw work there. It acts as if the command, and every Python process that it starts, had
called halfstep.integrations.register(). COMMAND is a program or a Python script:

  python -m halfstep.run trl sft --config sft.yaml
  python -m halfstep.run torchrun --nproc-per-node 8 train.py --optim halfstep_adamw
  python -m halfstep.run train.py --optim halfstep_lion
"""

import os
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

# Python imports the sitecustomize in this folder when it starts.
_STARTUP = str(Path(__file__).with_name("startup"))


def _resolved(command: list[str]) -> list[str]:
    name = command[0]
    if name.endswith(".py") and os.path.isfile(name):
        return [sys.executable, *command]
    # This Python's own programs are found even if its environment is not activated.
    found = shutil.which(name) or shutil.which(name, path=sysconfig.get_path("scripts"))
    return [found or name, *command[1:]]


def main(arguments: list[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__, end="")
        return 0
    command = arguments[1:] if arguments[:1] == ["--"] else arguments
    if not command or not command[0] or command[0].startswith("-"):
        print(__doc__, end="", file=sys.stderr)
        return 2
    path = os.environ.get("PYTHONPATH", "")
    others = [entry for entry in path.split(os.pathsep) if path and entry != _STARTUP]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([_STARTUP, *others])}
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    command = _resolved(command)
    try:
        # The command takes over this process, and with it the signals and the exit status.
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(f"halfstep.run: cannot run '{command[0]}': {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
