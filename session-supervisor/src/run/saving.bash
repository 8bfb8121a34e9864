# How a session's bash ends a run and saves its state. Reading this takes a quarter as long as starting bash, so a
# shell gets it only before its first run, or before it is given a state. A whole dump prints every function, so what
# is seldom needed is in files of its own.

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

# Fires the run's EXIT trap, if it has one, and returns the run's status. Locals here have our prefix, since that trap
# would see them in the place of its own variables.
__isoexec_finish() {
    # bash dropped the rest of the run's line, and with it the reset of its traps. A new shell has none.
    [[ ${__isoexec_status-} ]] || builtin exit 1
    builtin local __isoexec_code=$__isoexec_status __isoexec_trap
    # A FIFO of its own carries the text back into this shell without a fork. Given a length, bash reads it in one call.
    { builtin trap -p EXIT; builtin printf %${#__isoexec_ours}s; builtin read -rN ${#__isoexec_ours} __isoexec_trap; } <>/dev/shell/loop >&0
    if [[ $__isoexec_trap != "$__isoexec_ours" ]]; then
        { builtin trap -p EXIT && builtin printf '\0' && IFS= builtin read -rd '' __isoexec_trap; } <>/dev/shell/loop >&0
        builtin trap -- "$__isoexec_on_exit" EXIT
        builtin eval "builtin set -- $__isoexec_trap"
        __isoexec_trap=${3-}
        # The run's limit on nested calls must not stop ours.
        FUNCNEST= __isoexec_return "$__isoexec_code"
        builtin eval -- "${__isoexec_trap#"$__isoexec_before_trap"}"
        { FUNCNEST= __isoexec_ran 0; } &>/dev/null
    fi
    builtin return "$__isoexec_code"
}

__isoexec_return() {
    builtin return "$1"
}

# Reports the status $1, if there is one, and then the state, in the records that dump.rs reads. Printing the limits and
# the functions would be half the work, so that is done only if $2 is given.
__isoexec_dump() {
    command exec </dev/null 2>/dev/null >/dev/shell/reports && builtin printf '\0%s\0W\0' "${1:+S$1}" || builtin exit "${1:-1}"
    {
        builtin trap - {1..64}
        builtin eval -- "${__isoexec_undo-}"
        builtin unset __isoexec_undo __isoexec_status __isoexec_on_error
        builtin printf '\0B\0P'
        # Only in POSIX mode does `pwd` notice that another directory has taken the name of its own.
        if [[ ${PWD-} == /* && $PWD -ef . ]]; then
            builtin printf '%s\n' "$PWD"
        elif ! (builtin set -o posix; builtin pwd -P); then
            builtin printf '\0G'; builtin pwd -L
        fi
        builtin printf '\0K%s' "${DIRSTACK[@]}"
        builtin printf '\0U'; builtin umask
        builtin printf '\0A'; builtin alias -p
        if [[ ! ${2-} ]]; then
            builtin printf '\0V'; builtin declare -p
            builtin printf '\0N'; builtin declare -F
        else
            builtin printf '\0L'; builtin ulimit -Sa
            builtin printf '\0H'; builtin ulimit -Ha
            if [[ -e /dev/shell/variables ]]; then
                (builtin . /dev/shell/listing) || builtin exit
            else
                builtin printf '\0V'; builtin declare -p
                builtin printf '\0N'; builtin declare -F
                builtin printf '\0F'; builtin declare -f
            fi
        fi
        builtin printf '\0T'; builtin declare -f trap || builtin . /dev/shell/wrap
        builtin printf '\0E\0'
    } >/dev/shell/dump && builtin printf '\0D\0' || builtin exit
}

readonly -f __isoexec_{ran,finish,return,dump}
readonly __isoexec_save='\builtin trap - ERR DEBUG RETURN; __isoexec_ran 0; \builtin . /dev/shell/locals; __isoexec_dump "" whole'
readonly __isoexec_on_exit='{ \builtin eval "$__isoexec_save"; } &>/dev/null'
readonly __isoexec_ours="trap -- '$__isoexec_on_exit' EXIT"$'\n'
# A copy of the shell saves the state, so that the run's own trap finds its status, options and locals as they were.
readonly __isoexec_before_trap='{ (__isoexec_code=$?; \builtin eval "$__isoexec_save"; \builtin exit "$__isoexec_code") && \builtin :; } &>/dev/null;'
builtin trap -- "$__isoexec_on_exit" EXIT
builtin . /dev/shell/wrap
