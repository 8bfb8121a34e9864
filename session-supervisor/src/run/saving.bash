# How a session's bash ends a run and saves its state. Reading this takes a quarter as long as starting bash, so a
# shell gets it only before its first run, or before it is given a state. Every dump prints every function, so what
# is seldom needed is in files of its own.

__isoexec_wrap() {
    builtin declare -F trap >/dev/null || builtin . /dev/shell/trap
}

# Comes straight after a run, with its own output discarded, so that `set -x` shows nothing of ours.
__isoexec_ran() {
    if [[ $SHELLOPTS != braceexpand:hashall:interactive-comments ]]; then
        # Leaving POSIX mode switches aliases off.
        if [[ -o posix ]]; then builtin set +o posix; builtin shopt -s expand_aliases; fi
        builtin set +abefkmuvxCEHPT +o history +o pipefail -Bh
    fi
    # A syntax error inside a substitution leaves the parser of bash 5.2 writing outside its stack of quotes. A plain
    # syntax error resets that stack.
    builtin eval ')'
    # Only through this one does `exec` keep its redirections.
    builtin unset -f command
    __isoexec_status=$1
}

# Fires the run's EXIT trap, resets its other traps and returns its status. Locals here have our prefix, since that
# trap would see them in the place of its own variables.
__isoexec_finish() {
    # bash dropped the rest of the run's line, and with it the reset of its traps. A new shell has none.
    [[ ${__isoexec_status-} ]] || builtin exit 1
    builtin local __isoexec_code=$__isoexec_status __isoexec_trap
    # A FIFO of its own carries the text back into this shell without a fork.
    { builtin trap -p EXIT && builtin printf '\0' && IFS= builtin read -rd '' __isoexec_trap; } <>/dev/shell/loop >&0
    if [[ $__isoexec_trap != "trap -- '$__isoexec_on_exit' EXIT"$'\n' ]]; then
        builtin trap -- "$__isoexec_on_exit" EXIT
        builtin eval "builtin set -- $__isoexec_trap"
        __isoexec_trap=${3-}
        # The run's limit on nested calls must not stop ours.
        FUNCNEST= __isoexec_return "$__isoexec_code"
        builtin eval -- "${__isoexec_trap#"$__isoexec_before_trap"}"
        { FUNCNEST= __isoexec_ran 0; } &>/dev/null
    fi
    builtin trap - {1..64} 2>/dev/null
    builtin return "$__isoexec_code"
}

__isoexec_return() {
    builtin return "$1"
}

# Reports the whole state, in the records that dump.rs reads.
__isoexec_dump() {
    builtin eval -- "${__isoexec_undo-}" >/dev/null
    builtin unset __isoexec_undo __isoexec_status __isoexec_on_error
    command exec </dev/null >/dev/shell/reports && builtin printf '\0W\0' && command exec >/dev/shell/dump || builtin exit
    builtin printf '\0B\0P'
    # Only in POSIX mode does `pwd` notice that another directory has taken the name of its own.
    if [[ ${PWD-} == /* && $PWD -ef . ]]; then
        builtin printf '%s\n' "$PWD"
    elif ! (builtin set -o posix; builtin pwd -P); then
        builtin printf '\0G'; builtin pwd -L
    fi
    builtin printf '\0K%s' "${DIRSTACK[@]}"
    builtin printf '\0U'; builtin umask
    builtin printf '\0L'; builtin ulimit -Sa
    builtin printf '\0H'; builtin ulimit -Ha
    builtin printf '\0A'; builtin alias -p
    if [[ -e /dev/shell/variables ]]; then
        (builtin . /dev/shell/listing) || builtin exit
    else
        builtin printf '\0V'; builtin declare -p
        builtin printf '\0N'; builtin declare -F
        builtin printf '\0F'; builtin declare -f
    fi
    builtin printf '\0E\0'
    command exec >/dev/shell/reports && builtin printf '\0D\0' || builtin exit
}

readonly -f __isoexec_{wrap,ran,finish,return,dump}
readonly __isoexec_save='\builtin trap - ERR DEBUG RETURN; __isoexec_ran 0; \builtin . /dev/shell/locals; __isoexec_dump'
readonly __isoexec_on_exit='{ \builtin eval "$__isoexec_save"; } &>/dev/null'
# A copy of the shell saves the state, so that the run's own trap finds its status, options and locals as they were.
readonly __isoexec_before_trap='{ (__isoexec_code=$?; \builtin eval "$__isoexec_save"; \builtin exit "$__isoexec_code") && \builtin :; } &>/dev/null;'
builtin trap -- "$__isoexec_on_exit" EXIT
