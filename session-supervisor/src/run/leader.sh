# Leads the terminal of a run that has stepped aside, and runs its shell, "$@", as a job. When a terminal's leader
# exits, the kernel hangs up whatever is in the foreground. With job control that is the leader alone, so `server &`
# lives on as it does in the main shell.

exec 9>&2 2>/dev/null
"$@" 2>&9 9>&-
code=$?
# No one could bring back a job that Ctrl-Z has stopped.
while [ "$code" -gt 128 ] && kill -0 %%; do
    fg >/dev/null
    code=$?
done
exit "$code"
