# What a session's bash knows before its first run. It reads the FIFO /dev/shell/commands as its script, and
# answers on /dev/shell/reports in records of one letter, a text and a NUL. It opens that afresh each time,
# since a run may close anything. Everything goes through `builtin`, since a run may define any name.
# None of these functions calls another, since a run may leave `FUNCNEST=1`.

BASH_ARGV0=bash
shopt -s expand_aliases
if [[ ${__isoexec_lent-} ]]; then export -n "$__isoexec_lent"; unset __isoexec_lent; fi

# $1: the tag that the run's processes inherit. $2: the FIFO for errors.
__isoexec_begin() {
    builtin ulimit -x "$1"
    command exec >/dev/shell/out 2>"/dev/shell/$2"
}

# Reports a status. A shell that cannot report is of no more use. Reports are made through `exec`: a passing
# redirection would hold a descriptor for a moment after, and look like a run's open file.
# The first NUL cuts off whatever else has strayed there.
__isoexec_end() {
    command exec 2>/dev/null >/dev/shell/reports && builtin printf '\0S%s\0' "$1" || builtin exit "$1"
}

# Goes to $1 and returns 0, or 1 if it cannot write there. Failing that, goes to $2 and returns 2.
__isoexec_enter() {
    builtin local OLDPWD
    builtin cd -- "$1" || [[ $1 -ef . ]] || { builtin cd -- "$2"; builtin return 2; }
    [[ -w . ]]
}

readonly -f __isoexec_{begin,end,enter}
