"""Tab completion, through click's protocol and in the shells that are installed."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("me", "plain,merge-index"),
        ("cache pr", "plain,prune"),
        ("fetch -j wrong --if-exists sk", "plain,skip"),
        ("fetch https://example.com/a.csv -o da", "dir,da"),
        ("upload da", "file,da"),
        ("checkpoints ls da", "dir,da"),
    ],
)
def test_commands_choices_and_paths_are_completed(cli, line, offered):
    words = {"COMP_WORDS": f"cleanstop {line}", "COMP_CWORD": str(len(line.split()))}
    done = cli(env={"_CLEANSTOP_COMPLETE": "bash_complete", **words})
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, [offered], "")


# Each loads the script as the manual says. Outside a terminal, what would show the matches prints them.
SCRIPTS = {
    "bash": """
        eval "$(_CLEANSTOP_COMPLETE=bash_source cleanstop)"
        compopt() { [[ $2 == default ]] && compgen -f -- ur; }
        COMP_WORDS=(cleanstop fetch -i ur) COMP_CWORD=3
        _cleanstop_completion cleanstop
    """,
    "zsh": """
        compdef() { :; }
        _path_files() { print ur*; }
        eval "$(_CLEANSTOP_COMPLETE=zsh_source cleanstop)"
        words=(cleanstop fetch -i ur) CURRENT=4
        _cleanstop_completion
    """,
    "fish": """
        _CLEANSTOP_COMPLETE=fish_source cleanstop | source
        complete --do-complete 'cleanstop fetch -i ur'
    """,
}


@posix
@pytest.mark.parametrize("shell", [name for name in SCRIPTS if name == "bash" or shutil.which(name)])
def test_a_shell_completes_a_file_name(shell, tmp_path):
    (tmp_path / "urls.txt").touch()
    program = tmp_path / "cleanstop"
    program.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m cleanstop "$@"\n')
    program.chmod(0o755)
    env = {**os.environ, "HOME": str(tmp_path), "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run([shell, "-c", SCRIPTS[shell]], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["urls.txt"], "")
