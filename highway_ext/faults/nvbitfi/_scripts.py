"""The text of the scripts. Whatever the user named goes in quoted."""

import os
from collections.abc import Sequence
from shlex import quote

LOGS = "diff.log", "stdout_diff.log", "stderr_diff.log", "special_check.log"
STREAMS = "stdout.txt", "stderr.txt"
FAILURE = "run_failed.txt"  # there after a run that crashed

_OPENING = """\
#!/usr/bin/env bash
# {purpose}
app=${{APP_DIR:-$(dirname -- "${{BASH_SOURCE[0]}}")}}
"""

_RUN = """\
bin={folder}
command=("${{BIN_DIR:-$bin}}"/{words} "$@")
rm -f -- {written}

# NVBitFI ignores the exit status, so a crash has to show in a file, even if this script is killed.
echo "the run did not end" >{failure}
export NOBANNER=1 # NVBit would greet on stdout.
eval "${{PRELOAD_FLAG:-}}" '"${{command[@]}}"' >stdout.txt 2>stderr.txt
status=$?
if ((status == 0)); then
  rm -f {failure}
else
  echo "exit status $status" | tee {failure} >>stderr.txt
fi
exit $status
"""

_CHECK = """\
outputs=({outputs})
kept() {{ grep -a -v -E -e ':::Injecting.*:::' {ignored}-- "$1"; }}
compare() {{ diff -a <("$1" "$2" 2>&1) <("$1" "$app/golden_$2" 2>&1); }}

changes() {{
  for name in "${{outputs[@]}}"; do
    cmp -- "./$name" "$app/golden_$name" 2>&1
  done
  compare kept stdout.txt
}}

{critical_changes}

# NVBitFI goes by which logs are empty, so each outcome fills only those of its own class.
for log in {logs}; do
  : >"$log"
done
if [[ -e {failure} ]]; then # a crash
  {{ cat {failure} && compare kept stderr.txt; }} >stderr_diff.log
  exit 0
fi
compare kept stderr.txt >stderr_diff.log
critical_changes >special_check.log
if [[ -s special_check.log ]]; then # a critical change: diff.log outranks the other logs
  changes >diff.log
  compare kept stdout.txt >stdout_diff.log
elif [[ ! -s stderr_diff.log ]]; then # a tolerable change, or none
  changes >special_check.log
fi
exit 0
"""

_ANY_CHANGE = "critical_changes() { changes; }"

_CHANGED_LINES = """\
critical() {{ kept "$1" | grep -a -E -e {pattern}; }}
critical_changes() {{
  for name in "${{outputs[@]}}"; do
    [[ -f $name ]] || echo "$name is missing"
  done
  compare critical stdout.txt
}}"""


def run_script(
    program: str, script: str | None, arguments: Sequence[str], outputs: Sequence[str]
) -> str:
    """`script` is a file in the folder, which becomes the program's first argument."""
    folder, name = os.path.split(program)
    words = [quote(name), *([f'"$app"/{quote(script)}'] if script else []), *map(quote, arguments)]
    written = " ".join(map(quote, [*STREAMS, *outputs]))
    purpose = "Runs the program once, in the current folder, under the tool in PRELOAD_FLAG."
    body = _RUN.format(
        folder=quote(folder), words=" ".join(words), written=written, failure=FAILURE
    )
    return _OPENING.format(purpose=purpose) + body


def check_script(outputs: Sequence[str], ignored: str | None, critical: str | None) -> str:
    purpose = "Compares the run in the current folder with the golden one, and classes it."
    return _OPENING.format(purpose=purpose) + _CHECK.format(
        outputs=" ".join(map(quote, outputs)),
        ignored="" if ignored is None else f"-e {quote(ignored)} ",
        critical_changes=_ANY_CHANGE
        if critical is None
        else _CHANGED_LINES.format(pattern=quote(critical)),
        logs=" ".join(LOGS),
        failure=FAILURE,
    )
