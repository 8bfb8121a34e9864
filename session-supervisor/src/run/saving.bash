# How a session's bash saves its state. Reading this takes a quarter as long as starting bash, so a shell gets it
# only before the first run that can change its state, or before it is given functions or aliases.

# Comes straight after a run that can have changed anything, with its own output discarded, so that `set -x` shows
# nothing of ours.
__isoexec_ran() {
    if [[ $SHELLOPTS != braceexpand:hashall:interactive-comments ]]; then
        builtin set +abefkmuvxCEHPT +o history +o pipefail +o posix -Bh
        builtin shopt -s expand_aliases
    fi
    # Only through this one does `exec` keep its redirections.
    builtin unset -f command
    __isoexec_status=$1
}

# Locals here have our prefix, since the run's EXIT trap would see them in the place of its own variables.
__isoexec_end_anything() {
    # bash dropped the rest of the run's line, and with it the reset of its traps. A new shell has none.
    [[ ${__isoexec_status-} ]] || exit 1
    # The run's limit on nested calls must not stop ours.
    builtin local __isoexec_code=$__isoexec_status __isoexec_trap FUNCNEST
    # A FIFO of its own carries the text back into this shell without a fork.
    { builtin trap -p EXIT && builtin printf '\0' && IFS= builtin read -rd '' __isoexec_trap; } <>/dev/shell/loop >&0
    if [[ $__isoexec_trap != "trap -- '$__isoexec_on_exit' EXIT"$'\n' ]]; then
        builtin trap -- "$__isoexec_on_exit" EXIT
        builtin eval "builtin set -- $__isoexec_trap"
        __isoexec_return "$__isoexec_code"
        builtin eval -- "${3-}"
        { __isoexec_ran 0; } &>/dev/null
    fi
    builtin trap - {1..64} 2>/dev/null
    __isoexec_end "$__isoexec_code"
}

__isoexec_return() {
    builtin return "$1"
}

# Reports variables, the directory and the umask; with an argument, functions and aliases too.
__isoexec_dump() {
    builtin eval -- "${__isoexec_undo-}" >/dev/null
    builtin unset __isoexec_undo __isoexec_status
    command exec </dev/null >/dev/shell/reports || builtin exit
    builtin printf '\0P'
    if [[ ${PWD-} -ef . ]]; then builtin printf '%s\n' "$PWD"; else builtin pwd -P; fi
    builtin printf '\0U'; builtin umask
    builtin printf '\0V'; builtin declare -p
    if [[ ${1-} ]]; then
        builtin printf '\0N'; builtin declare -F
        builtin printf '\0F'; builtin declare -f
        builtin printf '\0A'; builtin alias -p
    fi
    builtin printf '\0D\0'
}

# The state survives `exit` and `set -e`, for the next shell to start from.
__isoexec_leave() {
    __isoexec_ran 0
    if ((${#FUNCNAME[@]} > 3 && BASH_VERSINFO[0] * 10 + BASH_VERSINFO[1] >= 51)); then __isoexec_drop_locals; fi
    __isoexec_dump all
}

# Left from inside a function, the shell still has its locals. Each global is marked with the trace attribute, which
# means nothing for a variable, and whatever hides the mark is unset.
__isoexec_drop_locals() {
    builtin mapfile -t __isoexec_names < <(builtin compgen -v)
    for __isoexec_name in "${__isoexec_names[@]}"; do
        [[ $__isoexec_name != @(BASH*|FUNCNAME|_|__isoexec*) ]] && builtin declare -gt "$__isoexec_name" || continue
        for _ in "${FUNCNAME[@]}"; do
            [[ ${!__isoexec_name@a} != *t* ]] && builtin unset -v "$__isoexec_name" || break
        done
        builtin declare -g +t "$__isoexec_name"
    done
}

# A run's own EXIT trap takes the place of ours. For a run that may set one, these catch the usual ways out.
__isoexec_guard_exit() {
    __isoexec_undo+=$'\nbuiltin unset -f exit'
    exit() {
        { builtin local __isoexec_code=$?; [[ $BASHPID != "$$" ]] || (__isoexec_leave); } &>/dev/null
        builtin exit "${@:-$__isoexec_code}"
    }
}

__isoexec_guard_errexit() {
    builtin set -E
    builtin trap '{ [[ $- != *e* || $BASHPID != "$$" ]] || (__isoexec_leave); } &>/dev/null' ERR
}

readonly -f __isoexec_{ran,end_anything,return,dump,leave,drop_locals,guard_exit,guard_errexit}
readonly __isoexec_on_exit='{ __isoexec_leave; } &>/dev/null'
trap -- "$__isoexec_on_exit" EXIT
