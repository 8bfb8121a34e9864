# Our EXIT trap saves the state after `exit` or `set -e`, and a run's own would take its place. This `trap` puts
# ours in front of the run's. Every dump prints it, so its body is in trap.bash.

function trap {
    \builtin local __isoexec_action=- __isoexec_name __isoexec_code=0 __isoexec_late=
    \builtin eval -- "$(</dev/shell/trap)"
} 9>&2 2>/dev/null
