# Lists many variables and functions, in a subshell. bash takes quadratic time to list names, but linear time to print
# those that it is given. So this prints the names of the last dump and forgets them, and lists only what is left.

\builtin mapfile -t __isoexec_names </dev/shell/variables
\builtin printf '\0V'; \builtin declare -p -- "${__isoexec_names[@]}"
\builtin unset -n -- "${__isoexec_names[@]}"
\builtin unset -v -- "${__isoexec_names[@]}"
\builtin mapfile -t __isoexec_names </dev/shell/functions
\builtin printf '\0N'; \builtin declare -pF -- "${__isoexec_names[@]}"
\builtin printf '\0F'; \builtin declare -pf -- "${__isoexec_names[@]}"
\builtin unset -f -- "${__isoexec_names[@]}"
\builtin unset -v __isoexec_names
\builtin printf '\0V'; \builtin declare -p
\builtin printf '\0N'; \builtin declare -F
\builtin printf '\0F'; \builtin declare -f
