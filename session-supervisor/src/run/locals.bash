# Left from inside a function, the shell still has its locals. Each global is marked with the trace attribute, which
# means nothing for a variable, and whatever hides the mark is unset.

__isoexec_drop_locals() {
    ((${#FUNCNAME[@]} > 4 && BASH_VERSINFO[0] * 10 + BASH_VERSINFO[1] >= 51)) || \builtin return 0
    \builtin mapfile -t __isoexec_names < <(\builtin compgen -v)
    for __isoexec_name in "${__isoexec_names[@]}"; do
        [[ $__isoexec_name != @(BASH*|FUNCNAME|_|__isoexec*) && ! -R $__isoexec_name ]] || \builtin continue
        \builtin declare -gt "$__isoexec_name" || \builtin continue
        for _ in "${FUNCNAME[@]}"; do
            [[ ${!__isoexec_name@a} != *t* ]] && \builtin unset -v "$__isoexec_name" || \builtin break
        done
        \builtin declare -g +t "$__isoexec_name"
    done
}
__isoexec_drop_locals
