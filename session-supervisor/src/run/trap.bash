# The body of the function `trap` that wrap.bash defines.

if [[ $# == 0 || $1 == -[!-]* || $1 == --?* || $* == -- ]]; then
    # bash hides the ERR trap from a function.
    [[ ! ${__isoexec_on_error-} ]] || \builtin trap -- "$__isoexec_on_error" ERR
    \builtin trap "$@" 2>&9 || \builtin return "$?"
    \builtin return 0
fi
[[ $1 != -- ]] || \builtin shift
if [[ $# != 1 && ($1 == *[!0-9]* || ! $1) ]]; then __isoexec_action=$1; \builtin shift; fi
for __isoexec_name; do
    case $__isoexec_name in
    [Ee][Xx][Ii][Tt] | SIGEXIT | 0)
        __isoexec_name=${__isoexec_action#"$__isoexec_on_exit"}
        if [[ $BASHPID != "$$" ]]; then \builtin trap -- "$__isoexec_action" EXIT
        elif [[ ${__isoexec_name#-} ]]; then \builtin trap -- "$__isoexec_before_trap${__isoexec_name#"$__isoexec_before_trap"}" EXIT
        else \builtin trap -- "$__isoexec_on_exit" EXIT; fi;;
    [Ee][Rr][Rr])
        # An ERR trap that a function resets comes back as it returns, but not one that it empties.
        if [[ $__isoexec_action != - ]]; then __isoexec_on_error=$__isoexec_action
        elif [[ ${__isoexec_on_error-} ]]; then __isoexec_on_error=
        else \builtin continue; fi
        \builtin trap -- "$__isoexec_on_error" ERR;;
    [Dd][Ee][Bb][Uu][Gg] | [Rr][Ee][Tt][Uu][Rr][Nn])
        [[ $__isoexec_action == - ]] ||
            \builtin printf -v __isoexec_late 'builtin trap -- %q %s' "$__isoexec_action" "$__isoexec_name ${__isoexec_late##* }";;
    *) \builtin trap -- "$__isoexec_action" "$__isoexec_name" 2>&9 || __isoexec_code=1;;
    esac
done
if [[ $__isoexec_late ]]; then
    # DEBUG and RETURN traps would fire for this function, so it sets them as it returns, and steps aside.
    \builtin unset -f trap
    # An EXIT trap that is set from now on replaces ours, so `exit` itself must save the state.
    [[ $BASHPID != "$$" ]] || \builtin declare -F exit >/dev/null || function exit {
        { \builtin local __isoexec_code=$?; [[ $BASHPID != "$$" ]] || (\builtin eval "$__isoexec_save"); } &>/dev/null
        \builtin exit "${@:-$__isoexec_code}"
    }
    __isoexec_undo+=$'\n[[ $(builtin declare -f exit) != *__isoexec* ]] || builtin unset -f exit'
    \builtin trap -- "builtin trap - RETURN; $__isoexec_late" RETURN
fi
\builtin return "$__isoexec_code"
