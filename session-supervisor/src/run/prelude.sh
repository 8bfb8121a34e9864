# The same as prelude.bash, for an image that has only a POSIX shell.

__isoexec_begin() {
    # dash and BusyBox have different letters for the limit on file locks.
    command ulimit -x "$1" || command ulimit -w "$1"
    command exec >/dev/shell/out 2>"/dev/shell/$2"
}

__isoexec_end() {
    command exec 2>/dev/null >/dev/shell/reports && command printf '\000S%s\000' "$1" || exit "$1"
}

__isoexec_enter() {
    set -- "$1" "$2" "${OLDPWD-}" 0
    command cd -- "$1" || { command cd -- "$2"; set -- "$1" "$2" "$3" 2; }
    if command [ "$3" ]; then OLDPWD=$3; else unset OLDPWD; fi
    command [ "$4" = 0 ] || return 2
    command [ -w . ]
}
