# How a session's bash ends a run and saves its state. Reading this takes a quarter as long as starting bash, so a
# shell gets it only before its first run, or before it is given a state.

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
    command exec </dev/null >/dev/shell/reports || builtin exit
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
        # bash takes quadratic time to list names, but linear time to print those that it is given. So a copy of the
        # shell prints the names of the last dump and forgets them, and lists only what is left.
        (
            builtin mapfile -t __isoexec_names </dev/shell/variables
            builtin printf '\0V'; builtin declare -p -- "${__isoexec_names[@]}"
            builtin unset -n -- "${__isoexec_names[@]}"
            builtin unset -v -- "${__isoexec_names[@]}"
            builtin mapfile -t __isoexec_names </dev/shell/functions
            builtin printf '\0N'; builtin declare -pF -- "${__isoexec_names[@]}"
            builtin printf '\0F'; builtin declare -pf -- "${__isoexec_names[@]}"
            builtin unset -f -- "${__isoexec_names[@]}"
            builtin unset -v __isoexec_names
            builtin printf '\0V'; builtin declare -p
            builtin printf '\0N'; builtin declare -F
            builtin printf '\0F'; builtin declare -f
            builtin printf '\0D\0'
        ) || builtin exit
    else
        builtin printf '\0V'; builtin declare -p
        builtin printf '\0N'; builtin declare -F
        builtin printf '\0F'; builtin declare -f
        builtin printf '\0D\0'
    fi
}

# Left from inside a function, the shell still has its locals. Each global is marked with the trace attribute, which
# means nothing for a variable, and whatever hides the mark is unset.
__isoexec_drop_locals() {
    ((${#FUNCNAME[@]} > 3 && BASH_VERSINFO[0] * 10 + BASH_VERSINFO[1] >= 51)) || builtin return 0
    builtin mapfile -t __isoexec_names < <(builtin compgen -v)
    for __isoexec_name in "${__isoexec_names[@]}"; do
        [[ $__isoexec_name != @(BASH*|FUNCNAME|_|__isoexec*) && ! -R $__isoexec_name ]] || continue
        builtin declare -gt "$__isoexec_name" || continue
        for _ in "${FUNCNAME[@]}"; do
            [[ ${!__isoexec_name@a} != *t* ]] && builtin unset -v "$__isoexec_name" || break
        done
        builtin declare -g +t "$__isoexec_name"
    done
}

# Our EXIT trap saves the state after `exit` or `set -e`, and a run's own would take its place. This `trap` puts
# ours in front of the run's.
__isoexec_wrap_trap() {
    builtin declare -F trap >/dev/null || trap() {
        builtin local __isoexec_action=- __isoexec_name __isoexec_code=0 __isoexec_late=
        if [[ $# == 0 || $1 == -[!-]* || $* == -- ]]; then
            # bash hides the ERR trap from a function.
            [[ ! ${__isoexec_on_error-} ]] || builtin trap -- "$__isoexec_on_error" ERR
            builtin trap "$@" 2>&9 || builtin return "$?"
            builtin return 0
        fi
        [[ $1 != -- ]] || builtin shift
        if [[ $# != 1 && ($1 == *[!0-9]* || ! $1) ]]; then __isoexec_action=$1; builtin shift; fi
        for __isoexec_name; do
            case $__isoexec_name in
            [Ee][Xx][Ii][Tt] | SIGEXIT | 0)
                __isoexec_name=${__isoexec_action#"$__isoexec_on_exit"}
                if [[ $BASHPID != "$$" ]]; then builtin trap -- "$__isoexec_action" EXIT
                elif [[ ${__isoexec_name#-} ]]; then builtin trap -- "$__isoexec_before_trap${__isoexec_name#"$__isoexec_before_trap"}" EXIT
                else builtin trap -- "$__isoexec_on_exit" EXIT; fi;;
            [Ee][Rr][Rr])
                # An ERR trap that a function resets comes back as it returns, but not one that it empties.
                if [[ $__isoexec_action != - ]]; then __isoexec_on_error=$__isoexec_action
                elif [[ ${__isoexec_on_error-} ]]; then __isoexec_on_error=
                else continue; fi
                builtin trap -- "$__isoexec_on_error" ERR;;
            [Dd][Ee][Bb][Uu][Gg] | [Rr][Ee][Tt][Uu][Rr][Nn])
                [[ $__isoexec_action == - ]] ||
                    builtin printf -v __isoexec_late 'builtin trap -- %q %s' "$__isoexec_action" "$__isoexec_name ${__isoexec_late##* }";;
            *) builtin trap -- "$__isoexec_action" "$__isoexec_name" 2>&9 || __isoexec_code=1;;
            esac
        done
        if [[ $__isoexec_late ]]; then
            # DEBUG and RETURN traps would fire for this function, so it sets them as it returns, and steps aside.
            builtin unset -f trap
            builtin trap -- "builtin trap - RETURN; $__isoexec_late" RETURN
        fi
        builtin return "$__isoexec_code"
    } 9>&2 2>/dev/null
}

# For a run that finds earlier runs' processes in the shell's process group. Job control gives each of its commands a
# group of its own, and this `kill` takes the shell's group to be the shell and the run's own jobs.
__isoexec_spare_older() {
    builtin set -m
    builtin declare -F kill >/dev/null && builtin return
    __isoexec_older=$'\n'$(builtin jobs -p)$'\n'
    __isoexec_undo+=$'\n[[ $(builtin declare -f kill) != *__isoexec* ]] || builtin unset -f kill'
    kill() {
        builtin local -a __isoexec_words
        builtin local __isoexec_word __isoexec_last= __isoexec_group IFS=$' \n'
        builtin read -r _ _ _ _ __isoexec_group _ </proc/self/stat
        for __isoexec_word; do
            if [[ $__isoexec_group == "$$" && $__isoexec_last != -[snlL] &&
                ($__isoexec_word == 0 || ($__isoexec_word == "-$$" && $__isoexec_last)) ]]; then
                [[ $__isoexec_last ]] || __isoexec_words+=(-TERM)
                for __isoexec_word in $(builtin jobs -pr); do
                    [[ $__isoexec_older == *$'\n'$__isoexec_word$'\n'* ]] || __isoexec_words+=("-$__isoexec_word")
                done
                __isoexec_word=$$
            fi
            __isoexec_words+=("$__isoexec_word")
            __isoexec_last=$__isoexec_word
        done
        builtin kill "${__isoexec_words[@]}" 2>&9
    } 9>&2 2>/dev/null
}

readonly -f __isoexec_{ran,finish,return,dump,drop_locals,wrap_trap,spare_older}
readonly __isoexec_save='\builtin trap - ERR DEBUG RETURN; __isoexec_ran 0; __isoexec_drop_locals; __isoexec_dump'
readonly __isoexec_on_exit='{ \builtin eval "$__isoexec_save"; } &>/dev/null'
# A copy of the shell saves the state, so that the run's own trap finds its status, options and locals as they were.
readonly __isoexec_before_trap='{ (__isoexec_code=$?; \builtin eval "$__isoexec_save"; \builtin exit "$__isoexec_code") && \builtin :; } &>/dev/null;'
builtin trap -- "$__isoexec_on_exit" EXIT
