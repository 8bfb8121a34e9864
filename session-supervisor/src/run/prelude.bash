# What a session's bash knows before its first run. It reads the FIFO /dev/shell/commands as its script, and
# answers on /dev/shell/reports in records of one letter, a text and a NUL. It opens that afresh each time,
# since a run may close anything. Everything goes through `builtin`, since a run may define any name.

BASH_ARGV0=bash
shopt -s expand_aliases
if [[ ${__isoexec_lent-} ]]; then export -n "$__isoexec_lent"; unset __isoexec_lent; fi

# $1: the tag that the run's processes inherit. $2: the FIFO for errors.
__isoexec_begin() {
    builtin ulimit -x "$1"
    command exec >/dev/shell/out 2>"/dev/shell/$2"
}

# Ends a run that cannot have changed anything. A shell that cannot report is of no more use. Reports are made
# through `exec`: a passing redirection would hold a descriptor for a moment after, and look like a run's open file.
# The first NUL cuts off whatever else has strayed there.
__isoexec_end() {
    command exec 2>/dev/null >/dev/shell/reports && builtin printf '\0S%s\0' "$1" || builtin exit "$1"
}

# Goes to $1, or else to $2 if that is given, and reports whether it is in $1 and can write there.
__isoexec_enter() {
    builtin local OLDPWD
    builtin cd -- "$1" || builtin cd -- "${2-/}" || builtin cd /
    [[ $PWD -ef $1 && -w . ]]
    __isoexec_end "$?"
}

readonly -f __isoexec_{begin,end,enter}
