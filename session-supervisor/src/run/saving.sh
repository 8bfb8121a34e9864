# The same as saving.bash, for an image that has only a POSIX shell.

__isoexec_ran() {
    set +aefuvxC
    __isoexec_status=$1
}

__isoexec_finish() {
    trap - HUP INT QUIT ABRT USR1 USR2 PIPE ALRM TERM CHLD CONT TSTP TTIN TTOU URG WINCH
    command set +o pipefail 2>/dev/null
    trap '{ __isoexec_ran 0; __isoexec_dump; } >/dev/null 2>&1' EXIT
    return "${__isoexec_status-1}"
}

__isoexec_dump() {
    command exec </dev/null 2>/dev/null >/dev/shell/reports && command printf '\000%s\000W\000' "${1:+S$1}" || exit "${1:-1}"
    command exec >/dev/shell/dump || exit
    command eval "${__isoexec_undo-}"
    unset __isoexec_undo __isoexec_status
    command printf '\000B\000P'
    if command [ "${PWD-}" -ef . ]; then
        command printf '%s\n' "$PWD"
    elif ! (command cd -P /proc/self/cwd && command [ "$PWD" -ef . ] && command pwd); then
        command printf '\000G'; command pwd
    fi
    command printf '\000U'; command umask
    command printf '\000V'; set; export -p
    command printf '\000E\000'
    command exec >/dev/shell/reports && command printf '\000D\000' || exit
}

trap '{ __isoexec_ran 0; __isoexec_dump; } >/dev/null 2>&1' EXIT
