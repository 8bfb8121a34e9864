# For a run that finds earlier runs' processes in the shell's process group. Job control gives each of its commands a
# group of its own, and this `kill` takes the shell's group to be the shell and the run's own jobs.

# Job control would switch `lastpipe` off.
\builtin shopt -q lastpipe || \builtin set -m
\builtin declare -F kill >/dev/null && \builtin return
__isoexec_older=$'\n'$(\builtin jobs -p)$'\n'
__isoexec_undo+=$'\n[[ $(builtin declare -f kill) != *__isoexec* ]] || builtin unset -f kill'
function kill {
    \builtin local -a __isoexec_words
    \builtin local __isoexec_word __isoexec_last= __isoexec_group IFS=$' \n'
    \builtin read -r _ _ _ _ __isoexec_group _ </proc/self/stat
    for __isoexec_word; do
        if [[ $__isoexec_group == "$$" && $__isoexec_last != -[snlL] &&
            ($__isoexec_word == 0 || ($__isoexec_word == "-$$" && $__isoexec_last)) ]]; then
            [[ $__isoexec_last ]] || __isoexec_words+=(-TERM)
            for __isoexec_word in $(\builtin jobs -pr); do
                [[ $__isoexec_older == *$'\n'$__isoexec_word$'\n'* ]] || __isoexec_words+=("-$__isoexec_word")
            done
            __isoexec_word=$$
        fi
        __isoexec_words+=("$__isoexec_word")
        __isoexec_last=$__isoexec_word
    done
    \builtin kill "${__isoexec_words[@]}" 2>&9
} 9>&2 2>/dev/null
